"""`python -m models`. Each command is a module with `configure(parser)` and `run(arguments)`."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType

from . import compare, embed, generate, rerank, train

COMMANDS = {"embed": embed, "rerank": rerank, "generate": generate, "train": train, "compare": compare}


def _parse(argv: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Two parsers, because argparse's subcommands cannot take options between their texts."""
    summary = "\n".join(f"  {name:<10}{command.__doc__}" for name, command in COMMANDS.items())
    program = f"python -m {__name__.rpartition('.')[0]}"  # The folder may have been copied under another name.
    top = argparse.ArgumentParser(program, epilog=summary, formatter_class=argparse.RawTextHelpFormatter)
    top.add_argument("command", choices=COMMANDS)
    name = top.parse_args(argv[:1]).command
    parser = argparse.ArgumentParser(f"{top.prog} {name}", description=COMMANDS[name].__doc__)
    COMMANDS[name].configure(parser)
    return COMMANDS[name], parser.parse_intermixed_args(argv[1:])


def main(argv: Sequence[str]) -> int:
    command, arguments = _parse(argv)
    try:
        return command.run(arguments) or 0
    except (ValueError, OSError, NotImplementedError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
