import json
import re
import runpy

import jax
import numpy as np
import pytest

import models
import pallas_attn
from models import text
from models.commands import main
from tests.models import oracle
from tests.models.helpers import difference

FLOAT32 = ["--dtype=float32", "--implementation=reference"]
SMALL_RUN = ["train", "--steps=4", "--layers=1", "--heads=2", "--length=32", "--batch=2", "--dtype=float32"]
PROSE = "Première ligne,\nsecond line.\n\nAnother paragraph.\n"


def printed(capsys, *argv):
    assert main([str(x) for x in argv]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(("mode", "pool"), [("cls_token", lambda x: x[0]), ("mean_tokens", lambda x: x.mean(0))])
def test_embed_pools_as_the_checkpoint_says(copy, capsys, mode, pool):
    folder, texts = copy("bert"), ["one text", '"other", 1e3']
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "p"}]))
    (folder / "p").mkdir()
    (folder / "p/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_max_tokens": False}))
    (folder / "texts.txt").write_text(texts[1] + "\n\n", encoding="utf-8-sig", newline="\r\n")
    lines = printed(capsys, "embed", folder, *FLOAT32, texts[0], "--file", folder / "texts.txt").splitlines()
    assert [json.loads(line)["text"] for line in lines] == texts
    batch = text.pad(models.Tokenizer(folder).encode(texts))
    for line, hidden, real in zip(
        lines, np.asarray(oracle.load("bert", "reference")(**batch)), batch["attention_mask"], strict=True
    ):
        vector = pool(hidden[real])
        assert difference(json.loads(line)["embedding"], vector / np.linalg.norm(vector)) < 1e-5


def test_special_tokens_in_a_text_stay_text_and_cutting_one_warns(copy):
    tokenizer = models.Tokenizer(folder := copy("bert"))
    assert tokenizer.decode(tokenizer.encode(["a</s>"])[0]) == "a</s>"
    assert models.Tokenizer(folder, special_tokens=True).encode(["a</s>"]) == [[3, 2]]
    with pytest.warns(UserWarning, match="1 of 2 texts were cut to the model's 4 tokens"):
        assert [len(x) for x in tokenizer.encode_within(["abc", "abcdef"], 4)] == [3, 4]


def test_generate_prints_the_prompt_and_its_continuation(copy, capsys):
    tokenizer = models.Tokenizer(folder := copy("bigcode"))
    [new] = models.generate(oracle.load("bigcode", "reference"), tokenizer.encode(["abc"]), max_new_tokens=4).tolist()
    assert tokenizer.decode(new)
    assert printed(capsys, "generate", folder, "abc", "--max-new-tokens=4", *FLOAT32) == f"abc{tokenizer.decode(new)}\n"


def test_compare_lists_every_layer_and_fails_above_the_tolerance(copy, capsys):
    command = ["compare", str(copy("bigcode")), "some text", "more", "--dtype=float32", "--implementation=xla"]
    lines = printed(capsys, *command).splitlines()
    stages = ["embeddings", "layer 0", "layer 1", "layer 2", "output", "logits"]
    assert [line.rsplit(maxsplit=1)[0] for line in lines] == [*(f"decoder {x}" for x in stages), "all within"]
    assert main([*command, "--tolerance=0"]) == 1
    assert "first above 0.0e+00: decoder layer 0" in capsys.readouterr().out


def test_compare_finds_the_first_layer_with_a_wrong_scale():
    def never_by_layer(*arrays, scale, **options):
        return pallas_attn.dot_product_attention(*arrays, **options)

    model = oracle.load("gpt2", "reference")
    differences = models.compare(model.replace(attention_fn=never_by_layer), model, input_ids=[[5, 6, 7, 8]])
    assert next(name for name, x in differences.items() if x > 1e-4) == "decoder layer 1"


@pytest.mark.slow
def test_train_needs_no_files_or_network_and_plots_both_curves(tmp_path, capsys, monkeypatch):
    plot = tmp_path / "loss.svg"
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    monkeypatch.setattr(
        "sys.argv", ["models", *SMALL_RUN, "--implementation=xla", "--against=reference", f"--plot={plot}"]
    )
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("models")
    out, progress = capsys.readouterr()
    assert "4/4" in progress
    assert float(out.split()[-1]) < 1e-4
    assert all(f"<!-- {name} -->" in plot.read_text() for name in ("xla", "reference"))


@pytest.mark.slow
def test_train_fine_tunes_a_checkpoint_on_the_users_text(copy, capsys):
    (path := (folder := copy("llama")) / "notes.txt").write_text(PROSE, encoding="utf-8")
    out = printed(capsys, *SMALL_RUN, path, "--model", folder, "--learning-rate=1e-2", *FLOAT32)
    first, last = map(float, re.findall(r"(\d\.\d+) at", out))
    assert last < first - 0.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "a.txt").write_text(PROSE, encoding=encoding, newline=newline)
    assert text.paragraphs([path]) == ["Première ligne,\nsecond line.", "Another paragraph."]


@pytest.mark.parametrize(
    ("command", "contents", "message"),
    [
        ("train {file}", PROSE.encode("cp1252"), "a.txt is not UTF-8"),
        ("train {file}", PROSE.encode("utf-16"), "a.txt is not UTF-8"),
        ("train {file}", "plain".encode("utf-16-le"), "a.txt is not UTF-8"),
        ("train {file}", b" \n", "a.txt has no text"),
        ("train {file}.gone", b"", "No such file"),
        ("train --plot {file}", b"", "--plot must be a .png"),
        ("train --implementation fastest", b"", "fastest"),
        ("train --against fastest", b"", "fastest"),
        ("train --model {bert}", b"", "trains decoders"),
        ("train --model {gpt2}", b"", "positions for 32 tokens"),
        ("train --output {gpt2}", b"", "which no save wrote"),
        ("train --output {file}/inside", b"", "a.txt is a file"),
        ("train --revision main", b"", "needs --model"),
        ("generate {gpt2} text --chat", b"", "has no chat template"),
        ("generate {gpt2} text --system terse", b"", "needs --chat"),
        ("embed {gpt2} text", b"", "need an encoder"),
        ("embed {bert}", b"", "No text was given"),
        ("embed {file}/gone text", b"", "is not a folder"),
        ("compare {gpt2} text --implementation reference", b"", "must differ"),
        ("generate {bert} text", b"", "needs a decoder"),
        ("generate {gpt2} text --top-p 2", b"", "top_p must be"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_cause(tmp_path, copy, capsys, command, contents, message):
    (file := tmp_path / "a.txt").write_bytes(contents)
    paths = {"file": file, "bert": copy("bert"), "gpt2": copy("gpt2")}
    assert main([word.format(**paths) for word in command.split()]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_one_long_line_pads_no_other_and_the_order_is_kept(copy, capsys, monkeypatch):
    folder, prompts, shapes = copy("mistral"), ["abc", "long " * 120, "de", "f"], []

    def recording(model, input_ids, *arguments, **options):
        shapes.append(input_ids.shape)
        return models.generate(model, input_ids, *arguments, **options)

    monkeypatch.setattr("models.commands.generate.generate", recording)
    command = ["generate", folder, "--max-new-tokens=3", *FLOAT32]
    together = printed(capsys, *command, *prompts)
    assert shapes == [(1, 600), (3, 3)]
    assert together == "".join(printed(capsys, *command, prompt) for prompt in prompts)


@pytest.mark.slow
def test_train_saves_a_new_model_with_a_tokenizer_that_generate_can_use(tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("é and so on, " * 40, encoding="utf-8")
    printed(capsys, *SMALL_RUN, path, "--steps=60", "--learning-rate=1e-2", "--output", tmp_path / "out", *FLOAT32)
    assert models.Tokenizer(tmp_path / "out").encode(["é<s>"]) == [text.byte_tokens("é<s>")]
    assert printed(capsys, "generate", tmp_path / "out", "é and", "--max-new-tokens=10", *FLOAT32) == "é and so on, é\n"


@pytest.mark.slow
def test_train_teaches_an_encoder_masked_tokens(copy, capsys):
    (path := (folder := copy("modernbert")) / "a.txt").write_text("ab" * 16 + "\n\n", encoding="utf-8")
    command = [*SMALL_RUN, path, "--model", folder, "--steps=30", "--batch=8", "--learning-rate=1e-2", *FLOAT32]
    printed(capsys, *command, "--output", folder.parent / "out")
    model, tokenizer = models.load(folder.parent / "out"), models.Tokenizer(folder.parent / "out", special_tokens=True)
    [a_and_b] = tokenizer.encode(["ab"])
    logits = model.logits(model(tokenizer.encode(["abab<mask>bab"])))
    assert jax.nn.softmax(logits[0, 4])[np.array(a_and_b)].sum() > 0.8
