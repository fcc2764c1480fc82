"""`python -m models`. Each command is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence

from models.commands import train

COMMANDS = {"train": train}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m models", description="Run transformers on pallas_attn.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return COMMANDS[arguments.command].run(arguments) or 0
    except (ValueError, OSError, NotImplementedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
