"""Run an unedited program, and its subprocesses, on drop-in layers."""

import argparse
import json
import os

import torch

from .._core.checks import Checker
from .._core.system import become
from ..compat._finder import Answer
from ..compat._registry import LAYERS, ON_REQUEST, answers_for, unasked_answers
from ._errors import UserError
from ._startup.sitecustomize import ANSWERS, FOLDER, ON_CPU

_BY_NAME = [*(layer.name for layer in LAYERS.values() if layer.by_name), *ON_REQUEST]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--cpu] [--with LAYER,...] -- COMMAND..."
    parser.add_argument("--cpu", action="store_true", help='make "cuda" mean the CPU')
    usual = [name for name in LAYERS if name not in _BY_NAME]
    parser.add_argument(
        "--with",
        dest="layers",
        action="append",
        default=[],
        metavar="LAYER,...",
        help=f"by default, these layers answer any import that nothing else can: {', '.join(usual)}. Name"
        f" some to use only those, whatever is installed. These come only if named: {', '.join(_BY_NAME)}",
    )
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    layers = [name.strip() for names in args.layers for name in names.split(",")]
    on_cpu = args.cpu or ON_CPU in os.environ
    environment = _environment(_answers(layers, on_cpu)) | ({ON_CPU: "1"} if on_cpu else {})
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program or not program[0]:
        raise UserError("run: give the command after `--`, as in `run -- python train.py`")
    try:
        become(program, environment)
    except OSError as error:
        hint = f"; try `-- python {program[0]}`" if program[0].endswith(".py") else ""
        raise UserError(f"run: cannot start {program[0]!r}: {error.strerror}{hint}") from None


def _answers(layers: list[str], on_cpu: bool) -> dict[str, Answer]:
    try:
        asked = answers_for(Checker("run"), layers) if layers else {}
    except ValueError as error:
        raise UserError(str(error)) from None
    if set(layers) <= set(_BY_NAME):
        return unasked_answers(has_gpu=not on_cpu and torch.cuda.is_available()) | asked
    return asked


def _environment(answers: dict[str, Answer]) -> dict[str, str]:
    if os.pathsep in FOLDER:
        raise UserError(f"run: PYTHONPATH cannot hold {FOLDER}, which has {os.pathsep!r} in its name")
    # The layers of an enclosing `run` stay, and where both name a layer for an import the later entry wins.
    entries = [os.environ.get(ANSWERS), *(f"{name}={json.dumps(ours)}" for name, ours in answers.items())]
    paths = [FOLDER, os.environ.get("PYTHONPATH")]
    return os.environ | {
        ANSWERS: ";".join(filter(None, entries)),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
