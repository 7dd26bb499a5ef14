"""Run an unedited program, and its subprocesses, on drop-in layers."""

import argparse
import os
import signal

from .._core.checks import Checker
from ..compat._registry import LAYERS, ON_REQUEST, modules_for
from ._errors import UserError
from ._startup.sitecustomize import FOLDER, VARIABLE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --with LAYER,... -- COMMAND..."
    parser.add_argument(
        "--with",
        dest="layers",
        action="append",
        required=True,
        metavar="LAYER,...",
        help=f"any of {', '.join([*LAYERS, *ON_REQUEST])}",
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    """Replaces this process with the program, so its signals, streams and exit status need no forwarding."""
    environment = _environment([name.strip() for names in args.layers for name in names.split(",")])
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program or not program[0]:
        raise UserError("run: give the command after `--`, as in `run --with spconv -- python train.py`")
    # Python ignores these two, and the program would inherit that.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(program[0], program, environment)
    except OSError as error:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        hint = f"; try `-- python {program[0]}`" if program[0].endswith(".py") else ""
        raise UserError(f"run: cannot start {program[0]!r}: {error.strerror}{hint}") from None


def _environment(layers: list[str]) -> dict[str, str]:
    try:
        modules = modules_for(Checker("run"), layers)
    except ValueError as error:
        raise UserError(str(error)) from None
    if os.pathsep in FOLDER:
        raise UserError(f"run: PYTHONPATH cannot hold {FOLDER}, which has {os.pathsep!r} in its name")
    # The layers of an enclosing `run` stay, and where both answer to a name the later entry wins.
    pairs = [os.environ.get(VARIABLE), *(f"{original}={ours}" for original, ours in modules.items())]
    paths = [FOLDER, os.environ.get("PYTHONPATH")]
    return os.environ | {
        VARIABLE: ",".join(filter(None, pairs)),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
