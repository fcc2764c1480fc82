"""Run one checkpoint on two implementations and print each layer's difference."""

import argparse

import jax.numpy as jnp
import numpy as np

from .. import text
from ..architectures import Architecture, EncoderDecoder
from ..comparison import compare
from ..hub.loading import load
from ..hub.tokenizer import Tokenizer
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_texts(parser, "text")
    parser.add_argument("--against", default="reference", metavar="IMPLEMENTATION", help="(default: reference)")
    parser.add_argument(
        "--tolerance", type=float, help="(default: 1e-4 in float32, otherwise 16 roundings of the dtype)"
    )


def run(arguments: argparse.Namespace) -> int:
    if arguments.implementation == arguments.against:
        raise ValueError(f"--implementation and --against must differ, but both are {arguments.against}.")
    texts = options.texts(arguments)
    model = load(arguments.model, revision=arguments.revision, **options.runtime(arguments))
    documents = Tokenizer(arguments.model, revision=arguments.revision).encode(texts)
    baseline = model.replace(implementation=arguments.against)
    groups = [[documents[i] for i in group] for group in text.by_length(documents)]
    found = [compare(model, baseline, **_batch(model, group)) for group in groups]
    differences = {name: np.max([x[name] for x in found]) for name in found[0]}
    tolerance = arguments.tolerance
    if tolerance is None:
        tolerance = max(1e-4, 16 * float(jnp.finfo(model.config.dtype).eps))
    for name, difference in differences.items():
        print(f"{name:<20}{difference:.1e}")
    # Written so that NaN counts as too far.
    first = next((name for name, difference in differences.items() if not difference <= tolerance), None)
    print(f"first above {tolerance:.1e}: {first}" if first else f"all within {tolerance:.1e}")
    return int(first is not None)


def _batch(model: Architecture, documents: list[list[int]]) -> dict[str, np.ndarray]:
    batch = text.pad(documents, left=True)
    if isinstance(model, EncoderDecoder):
        targets = text.pad([[model.config.start_token, *document] for document in documents])
        batch |= {f"decoder_{name}": x for name, x in targets.items()}
    return batch
