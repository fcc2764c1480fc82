"""Options that several commands share."""

import argparse
from typing import TypedDict

import jax

from .. import text


class Runtime(TypedDict):
    dtype: str
    implementation: str | None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to {2**32 - 1}, got {text!r}")
    return int(text)


def utf8(text: str) -> str:
    """argparse reports the error that stray bytes raise here."""
    return text.encode().decode()


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation", help="of attention, such as hopper, xla or reference (default: the fastest)"
    )
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], help="(default: bfloat16 on a GPU, otherwise float32)"
    )


def runtime(arguments: argparse.Namespace) -> Runtime:
    dtype = arguments.dtype or ("bfloat16" if jax.default_backend() == "gpu" else "float32")
    return Runtime(dtype=dtype, implementation=arguments.implementation)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hugging Face name or a local folder")
    add_revision(parser)
    add_runtime(parser)


def add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="the model's branch, tag or commit on Hugging Face (default: main)")


def add_texts(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument("texts", nargs="*", type=utf8, metavar=name)
    parser.add_argument("--file", help=f"UTF-8 text with one {name} on each line; blank lines are skipped")


def texts(arguments: argparse.Namespace) -> list[str]:
    lines = text.read(arguments.file).split("\n") if arguments.file else []
    if not (given := [*arguments.texts, *(line for line in lines if line.strip())]):
        raise ValueError("No text was given, as arguments or with --file.")
    return given
