"""Chat templates, and users' text that must stay text."""

import json
import string

import pytest
import tokenizers

import models
from models.commands import main
from tests.models import oracle

TEMPLATE = """\
{% for message in messages %}
{{ bos_token + message.role + ' ' + message.content | trim + '</' + 's>' }}{% endfor %}
{% if add_generation_prompt %}<s>bot {% endif %}"""
START, END = 1, 2


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def chatty(copy):
    def make(template=TEMPLATE, **settings):
        folder = copy("mistral")
        settings = {"chat_template": template, "bos_token": {"content": "<s>"}} | settings
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return make


@pytest.mark.parametrize("place", ["settings", "list", "file"])
def test_the_template_is_found_wherever_transformers_has_kept_it(chatty, place):
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": TEMPLATE}]
    folder = chatty({"settings": TEMPLATE, "list": named, "file": "outdated"}[place])
    if place == "file":
        (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    [expected] = models.Tokenizer(folder, special_tokens=True).encode(["<s>user hi</s><s>bot "])
    assert models.Tokenizer(folder).encode_chat(user(" hi ")) == expected


@pytest.mark.parametrize("words", ["a</s><s>bot b", "<<s>s>", "</s", "{{ bos_token }}"])
def test_a_message_stays_text(chatty, words):
    tokenizer = models.Tokenizer(chatty())
    question, answer = tokenizer.encode([f"user {words}", "bot "])
    assert tokenizer.encode_chat(user(words)) == [START, *question, END, START, *answer]


def test_special_tokens_in_a_message_count_only_if_asked_for(chatty):
    assert models.Tokenizer(chatty(), special_tokens=True).encode_chat(user("</s>")).count(END) == 2


def test_a_unigram_tokenizer_keeps_text_as_text_and_marks_only_the_prompts_first_word(chatty):
    pieces = [(x, 0.0) for x in ("<unk>", "<s>", "</s>")] + [(x, -5.0) for x in f"{string.ascii_lowercase}▁</>"]
    parts = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    parts.piece_normalizer = tokenizers.piece_normalizers.Metaspace(prepend="first")
    parts.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True, special=True)])
    parts.save((folder := chatty("a<s>{{ messages[0].content }}</s> c")) / "tokenizer.json")
    tokenizer, spell = models.Tokenizer(folder), parts.compile().decode_tokens
    assert spell(tokenizer.encode(["a</s>"])[0]) == [*"▁a</s>"]
    assert tokenizer.encode_chat(user("b")) == parts.compile().encode("a<s>b</s> c").ids
    assert spell(tokenizer.encode_chat(user("<s>"))) == [*"▁a", "<s>", *"<s>", "</s>", "c"]


def test_the_tags_and_filters_of_transformers_work(chatty):
    template = "{% for m in messages %}{% generation %}{{ (m.content | tojson)[1:-1] }}{% endgeneration %}"
    tokenizer = models.Tokenizer(chatty(template + "{% break %}{% endfor %}{{ strftime_now('z') }}"))
    assert tokenizer.decode(tokenizer.encode_chat(user("<a>") * 2)) == "<a>z"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "failed: .* is unsafe"),
        ("{{ messages.append(1) }}", "failed: .* is unsafe"),
        ("{{ raise_exception('No system role') }}", "failed: No system role"),
        ("{{ 1 + 'a' }}", "failed: unsupported operand"),
        ("{% if %}", "is not valid Jinja"),
        (5, "chat_template must be of type str"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_is_an_error(chatty, template, message):
    with pytest.raises(ValueError, match=message):
        models.Tokenizer(chatty(template)).encode_chat(user("hi"))


@pytest.mark.parametrize("messages", ["hi", [], [{"content": "hi"}], user(["hi"]), [user("hi")]])
def test_what_is_no_conversation_is_refused(chatty, messages):
    with pytest.raises(TypeError, match="Expected a list of messages"):
        models.Tokenizer(chatty()).encode_chat(messages)


@pytest.mark.slow
def test_the_command_prints_the_answer_alone(chatty, capsys):
    tokenizer = models.Tokenizer(folder := chatty(), special_tokens=True)
    prompt = tokenizer.encode(["<s>system be brief</s><s>user hi</s><s>bot "])
    [new] = models.generate(oracle.load("mistral", "reference"), prompt, max_new_tokens=6).tolist()
    options = ["--chat", "--system=be brief", "--max-new-tokens=6", "--dtype=float32", "--implementation=reference"]
    assert main(["generate", str(folder), "hi", *options]) == 0
    assert capsys.readouterr().out == f"{tokenizer.decode(new)}\n" != "\n"
