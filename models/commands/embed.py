"""Embed texts, and print one JSON object for each or their similarities."""

import argparse
import json

from models.commands import options
from models.retrieval import Retriever


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_texts(parser, "text")
    parser.add_argument("--similarity", action="store_true", help="print the cosine of every pair in place of vectors")


def run(arguments: argparse.Namespace) -> None:
    texts = options.texts(arguments)
    vectors = Retriever.load(arguments.model, **options.runtime(arguments)).embed(texts)
    for text, vector in zip(texts, vectors, strict=True):
        if arguments.similarity:
            print(*(f"{cosine:6.3f}" for cosine in vectors @ vector), "", text)
        else:
            print(json.dumps({"text": text, "embedding": [float(str(x)) for x in vector]}, ensure_ascii=False))
