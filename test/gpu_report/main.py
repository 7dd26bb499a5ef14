"""Builds, times, checks, profiles, tests and sanitizes the CUDA code on this machine's GPU.

OUT gets summary.md, times.jsonl and log.txt. Nothing is downloaded. The exit status is 1 if a stage failed,
and 2 if there is no GPU.
"""

import argparse
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from .machine import ProbeError, describe
from .report import TIMES, Report
from .stages import SECONDS, Setting, stages
from .summary import REHEARSAL

PROBE_SECONDS = 60
REHEARSAL_TIME_SCALE = 10  # it may have two cores and no GPU


def _parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="test/gpu-report", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write to")
    parser.add_argument(
        "--scans", type=Path, metavar="FOLDER", help="scans in metres (default: generated ones)"
    )
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="wheels to install for the benchmarks")
    parser.add_argument(
        "--stages", default=",".join(SECONDS), metavar="NAME,...", help="those to run (default: %(default)s)"
    )
    parser.add_argument(
        "--time-scale",
        type=float,
        metavar="FACTOR",
        help="multiplies the time limits, for a machine with fewer than 16 cores or a slow GPU",
    )
    parser.add_argument(
        "--prebuilt", action="store_true", help="use the library that is in this checkout, and build nothing"
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="run every stage on shrunken scenes, on the CPU if there is no GPU; the times mean nothing",
    )
    args = parser.parse_args(argv)
    if args.time_scale is None:
        args.time_scale = REHEARSAL_TIME_SCALE if args.rehearse else 1
    args.stages = args.stages.split(",")
    if unknown := [name for name in args.stages if name not in SECONDS]:
        parser.error(f"unknown stage {unknown[0]!r}; the stages are {', '.join(SECONDS)}")
    if not 0 < args.time_scale <= 1000:
        parser.error(f"--time-scale must be above 0 and at most 1000, got {args.time_scale:g}")
    for folder in (args.scans, args.peers):
        if folder and not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    if args.peers and not any(args.peers.glob("*.whl")):
        parser.error(f"{args.peers} holds no wheels")
    if args.out.exists() and not args.out.is_dir():
        parser.error(f"{args.out} is not a folder")
    return args


def _setting(args: argparse.Namespace, python: str, facts: dict[str, str]) -> Setting:
    wheels = tuple(sorted(args.peers.resolve().glob("*.whl"))) if args.peers else ()
    among_wheels = any(wheel.name.startswith("spconv_triton-") for wheel in wheels)
    return Setting(
        python,
        args.out.resolve() / TIMES,
        device="cpu" if facts["GPU"] == "none" else "cuda",
        rehearsal=args.rehearse,
        prebuilt=args.prebuilt,
        scans=args.scans and args.scans.resolve(),
        wheels=wheels,
        has_spconv_triton=among_wheels or facts["spconv-triton"] == "installed",
        time_scale=args.time_scale,
    )


def _no_gpu(cause: object) -> int:
    print(f"gpu-report: no GPU to report on: {cause}", file=sys.stderr)
    return 2


def main(argv: list[str] | None = None) -> int:
    began, args = time.monotonic(), _parse_arguments(argv)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage is ended too
    python = (
        os.path.abspath(shutil.which(given) or given) if (given := os.getenv("PYTHON")) else sys.executable
    )
    try:
        facts = describe(python, PROBE_SECONDS)
    except ProbeError as error:
        return _no_gpu(error)
    if facts["GPU"] == "none" and not args.rehearse:
        return _no_gpu(f"torch {facts['torch']} finds no CUDA device; --rehearse needs none")

    setting = _setting(args, python, facts)
    if setting.has_spconv_triton:
        facts["spconv-triton"] = "installed"
    if args.rehearse:
        facts = {"Mode": REHEARSAL, **facts}
    available = stages(setting)
    chosen = [stage for stage in available if stage.name in args.stages]
    if not chosen:
        print("gpu-report: those stages need spconv-triton; give its wheel with --peers", file=sys.stderr)
        return 2
    seconds = sum(stage.seconds for stage in available) - (time.monotonic() - began)
    return Report(chosen, facts, args.out).run(seconds)
