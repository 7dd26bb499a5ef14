"""The options that every timing command takes, and the record that they all append to."""

import argparse
import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .scenes import Scenes


def common_parser(module: str, description: str | None, device: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument(
        "scans", nargs="?", type=Path, help="a folder of scans in metres (default: generated ones)"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device, help="default: %(default)s")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run a GPU's rows on shrunken scenes, on either device; the times mean nothing",
    )
    parser.add_argument("--record", type=Path, metavar="FILE", help="append each row to this, as JSON")
    return parser


def regex(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    args = parser.parse_args()
    if args.scans and not args.scans.is_dir():
        parser.error(f"{args.scans} is not a folder")
    if args.record and not args.record.parent.is_dir():
        parser.error(f"{args.record.parent} is not a folder")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return args


def scenes_of(args: argparse.Namespace) -> Callable[[], Scenes]:
    """Another process can call it."""
    return partial(Scenes, args.scans, torch.device(args.device), args.rehearse)


def record(args: argparse.Namespace, **fields: Any) -> None:
    """Call it before printing a row, so that whatever has been printed is also on disk."""
    if args.record:
        with args.record.open("a") as file:
            file.write(json.dumps({**fields, "device": args.device, "rehearsal": args.rehearse}) + "\n")
