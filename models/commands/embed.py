"""Embed texts, and print one JSON object for each or their similarities."""

import argparse
import json

from ..retrieval import Retriever
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_texts(parser, "text")
    parser.add_argument("--similarity", action="store_true", help="print the similarity of every pair instead")


def run(arguments: argparse.Namespace) -> None:
    texts = options.texts(arguments)
    retriever = Retriever.load(arguments.model, revision=arguments.revision, **options.runtime(arguments))
    vectors = retriever.embed(texts)
    for text, vector in zip(texts, vectors, strict=True):
        if arguments.similarity:
            print(*(f"{x:z6.3f}" for x in retriever.similarity(vector, vectors)), "", text)
        else:
            print(json.dumps({"text": text, "embedding": [float(str(x)) for x in vector]}, ensure_ascii=False))
