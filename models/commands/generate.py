"""Continue prompts with a decoder, or answer them with an encoder-decoder."""

import argparse

import jax

from .. import text
from ..architectures import Architecture, Decoder
from ..generation import generate
from ..hub.loading import load
from ..hub.tokenizer import Tokenizer
from ..layers.cache import EIGHT_BITS
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_texts(parser, "prompt")
    parser.add_argument("--chat", action="store_true", help="answer each prompt, in the checkpoint's chat template")
    parser.add_argument("--system", type=options.utf8, metavar="TEXT", help="a system message for --chat")
    parser.add_argument("--max-new-tokens", type=options.positive, default=40, help="(default: 40)")
    parser.add_argument("--num-beams", type=options.positive, default=1)
    parser.add_argument("--length-penalty", type=float, default=1.0, help="higher favours longer beams (default: 1)")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0 samples (default: 0)")
    parser.add_argument("--top-k", type=options.positive)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=options.seed, default=0)
    parser.add_argument("--cache-dtype", choices=EIGHT_BITS, help="keep keys and values in eight bits")
    parser.add_argument("--no-cache", dest="use_cache", action="store_false", help="run all tokens at every step")
    parser.add_argument(
        "--special-tokens", action="store_true", help="read <|im_start|> and the like as control tokens"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.system is not None and not arguments.chat:
        raise ValueError("--system needs --chat.")
    prompts = options.texts(arguments)
    tokenizer = Tokenizer(arguments.model, special_tokens=arguments.special_tokens, revision=arguments.revision)
    if arguments.chat:
        system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        documents = [tokenizer.encode_chat([*system, {"role": "user", "content": prompt}]) for prompt in prompts]
    else:
        documents = tokenizer.encode(prompts)
    model = load(arguments.model, revision=arguments.revision, **options.runtime(arguments))
    continues = isinstance(model, Decoder) and not arguments.chat
    for prompt, document, row in zip(prompts, documents, _new_tokens(model, documents, arguments), strict=True):
        new = [token for token in row if token not in model.config.end_tokens]
        print(prompt + tokenizer.decode(new, document) if continues else tokenizer.decode(new))


def _new_tokens(model: Architecture, documents: list[list[int]], arguments: argparse.Namespace) -> list[list[int]]:
    names = [
        "max_new_tokens",
        "num_beams",
        "length_penalty",
        "temperature",
        "top_k",
        "top_p",
        "use_cache",
        "cache_dtype",
    ]
    search = {name: getattr(arguments, name) for name in names}
    rows: dict[int, list[int]] = {}
    key = jax.random.key(arguments.seed)
    for group in text.by_length(documents):
        batch = text.pad([documents[i] for i in group], left=True)
        new = generate(model, batch["input_ids"], batch["attention_mask"], key=key, **search)
        rows.update(zip(group, new.tolist(), strict=True))
        key = jax.random.fold_in(key, arguments.max_new_tokens)  # The steps have used the numbers below it.
    return [rows[i] for i in range(len(documents))]
