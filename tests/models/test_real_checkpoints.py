import re

import numpy as np
import pytest

import models
from models import text
from models.commands import main
from tests.models import oracle
from tests.models.helpers import difference

pytestmark = pytest.mark.download


def check_output(model, name):
    values = oracle.REAL[name]
    output = oracle.output(model, oracle.padded(values["documents"], left=True))
    assert difference(output[:, values["columns"]], values["output"]) < oracle.TOLERANCE


@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2"])
def test_embeddings_match_and_put_like_texts_together(name):
    retriever, values = models.Retriever.load(name, implementation="xla"), oracle.REAL[name]
    check_output(retriever.model, name)
    vectors = retriever.embed(values["texts"])
    assert difference(vectors[:, values["columns"]], values["embeddings"]) < oracle.TOLERANCE
    cat, kitten, rates = vectors
    assert cat @ kitten > cat @ rates + 0.4


@pytest.mark.parametrize("name", ["cross-encoder/ms-marco-MiniLM-L6-v2"])
def test_the_reranker_scores_and_orders_passages_as_the_oracle_does(name, capsys):
    values = oracle.REAL[name]
    (query, *_), passages = zip(*values["texts"], strict=True)
    scores = models.Retriever.load(name, implementation="xla").score(query, passages)
    assert difference(scores, values["scores"]) < oracle.TOLERANCE
    assert main(["rerank", name, query, *passages, "--dtype=float32", "--implementation=xla"]) == 0
    printed = [line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines()]
    assert printed == [passages[i] for i in np.argsort(values["scores"])[::-1]]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "google-t5/t5-small"])
def test_tokens_logits_and_greedy_text_match(name):
    model, values = models.load(name, implementation="xla"), oracle.REAL[name]
    prompts = models.Tokenizer(name).encode(values["texts"])
    assert prompts == values["documents"]["input_ids"]
    check_output(model, name)
    if model.config.layers < 12:  # A deep model takes long to compile, and shows nothing more.
        assert models.generate(model, **text.pad(prompts, left=True), max_new_tokens=6).tolist() == values["greedy"]


@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "sentence-transformers/all-mpnet-base-v2"])
def test_a_text_longer_than_the_window_has_the_oracles_hidden_states_and_embedding(name):
    retriever, values = models.Retriever.load(name, implementation="xla"), oracle.REAL[name]
    assert retriever.tokenizer.encode(values["texts"]) == values["documents"]["input_ids"]
    assert len(values["documents"]["input_ids"][0]) > 129
    check_output(retriever.model, name)
    assert difference(retriever.embed(values["texts"])[:, values["columns"]], values["embeddings"]) < oracle.TOLERANCE


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_chat_model_answers_a_question_as_the_oracle_does(name, capsys):
    chat = oracle.REAL[name]["chat"]
    assert models.Tokenizer(name).encode_chat(chat["messages"]) == chat["tokens"]
    assert (
        main(["generate", name, chat["messages"][0]["content"], "--chat", "--max-new-tokens=12", "--dtype=float32"])
        == 0
    )
    assert capsys.readouterr().out == chat["answer"] + "\n"
    assert "Paris" in chat["answer"]


@pytest.mark.parametrize(
    ("name", "page"), [("distilbert/distilgpt2", "models"), ("answerdotai/ModernBERT-base", "models-training")]
)
def test_the_manuals_examples_run_as_they_stand(name, page, pytestconfig, tmp_path, monkeypatch):
    manual = (pytestconfig.rootpath / f"docs/{page}.md").read_text(encoding="utf-8")
    examples = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.S))
    assert name in examples
    monkeypatch.chdir(tmp_path)
    exec(examples, {})
