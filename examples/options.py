"""What the command lines of `segmentation.py` and `label.py` share."""

import argparse
import os

import torch

RANK, LOCAL_RANK = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
RANKS = int(os.environ.get("WORLD_SIZE", 1))
USER_ERRORS = (OSError, ValueError, ImportError)  # these get one line, and no traceback


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_shared_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--columns", type=comma_list, metavar="NAME,...", help="every column of .bin or text scans")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
