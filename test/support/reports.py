"""Runs the GPU report's stages, and reads what they write."""

import json
import re
import sys
from pathlib import Path

from gpu_report.report import Report
from gpu_report.stages import Setting, stages

FACTS = {"GPU": "A card", "torch": "2.11", "spconv-triton": "not installed"}
FILES = {"summary.md", "times.jsonl", "log.txt"}


def real_stage(name, times=Path("times.jsonl"), **setting):
    return next(stage for stage in stages(Setting(sys.executable, times, **setting)) if stage.name == name)


def report(chosen, out, seconds):
    return Report(chosen, FACTS, out).run(seconds)


def records(out):
    return [each for each in map(json.loads, (out / "times.jsonl").read_text().splitlines()) if "row" in each]


def cells(markdown):
    """By the first cell of each row of its tables. Of two rows with one name, the first counts."""
    rows = [re.split(r" ?\| ?", line)[1:-1] for line in markdown.splitlines() if line.startswith("|")]
    return {name: rest for name, *rest in reversed(rows)}
