"""Parses the arguments and runs one command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import _check, _demo, _info, _run
from ._errors import UserError

# A command is a module with a one-line docstring, `add_arguments(parser)` and `run(args) -> exit status`.
COMMANDS = {"info": _info, "demo": _demo, "check": _check, "run": _run}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status, which is 2 for a user's error."""
    parser = _Parser(prog="python -m points_kernels", description="Point-cloud ops for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    try:
        args = parser.parse_args(argv)
        return COMMANDS[args.command].run(args)
    except UserError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 2
