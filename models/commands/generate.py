"""Continue prompts with a decoder, or answer them with an encoder-decoder."""

import argparse

import jax

from .. import text
from ..architectures import Decoder
from ..generation import generate
from ..hub.loading import load
from ..hub.tokenizer import Tokenizer
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_texts(parser, "prompt")
    parser.add_argument("--max-new-tokens", type=options.positive, default=40, help="(default: 40)")
    parser.add_argument("--num-beams", type=options.positive, default=1)
    parser.add_argument("--length-penalty", type=float, default=1.0, help="higher favours longer beams (default: 1)")
    parser.add_argument("--temperature", type=float, default=0.0, help="above 0 samples (default: 0)")
    parser.add_argument("--top-k", type=options.positive)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--seed", type=options.seed, default=0)
    parser.add_argument("--no-cache", dest="use_cache", action="store_false", help="run all tokens at every step")
    parser.add_argument(
        "--special-tokens", action="store_true", help="read <|im_start|> and the like as control tokens"
    )


def run(arguments: argparse.Namespace) -> None:
    prompts = options.texts(arguments)
    model = load(arguments.model, **options.runtime(arguments))
    tokenizer = Tokenizer(arguments.model, special_tokens=arguments.special_tokens)
    documents = tokenizer.encode(prompts)
    names = ["max_new_tokens", "num_beams", "length_penalty", "temperature", "top_k", "top_p", "use_cache"]
    search = {name: getattr(arguments, name) for name in names}
    batch, key = text.pad(documents, left=True), jax.random.key(arguments.seed)
    rows = generate(model, batch["input_ids"], batch["attention_mask"], key=key, **search)
    for prompt, document, row in zip(prompts, documents, rows.tolist(), strict=True):
        new = [token for token in row if token not in model.config.end_tokens]
        print(prompt + tokenizer.decode(new, document) if isinstance(model, Decoder) else tokenizer.decode(new))
