"""Order passages by how well they answer a query."""

import argparse

import numpy as np

from ..retrieval import Retriever
from . import options


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("query", type=options.utf8)
    options.add_texts(parser, "passage")


def run(arguments: argparse.Namespace) -> None:
    passages = options.texts(arguments)
    scores = Retriever.load(arguments.model, revision=arguments.revision, **options.runtime(arguments)).score(
        arguments.query, passages
    )
    for index in np.argsort(-scores, kind="stable"):
        print(f"{scores[index]:8.3f}  {passages[index]}")
