"""The report's real stages on shrunken scenes: whole, killed, and with a peer that hangs."""

import os
import re
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.scenes import Scenes
from benchmarks.suite import Suite
from benchmarks.threads import ROWS as THREAD_ROWS
from gpu_report import stages
from gpu_report.main import main
from gpu_report.runner import ROOT
from gpu_report.summary import OURS, REHEARSAL
from support.reports import FILES, cells, real_stage, records, report

# Our spconv layer under spconv-triton's name, and as much of Triton as the tuning touches.
STAND_IN = {
    "spconv_triton/__init__.py": "",
    "spconv_triton/constants.py": "",
    "spconv_triton/pytorch.py": "from points_kernels.compat.spconv.pytorch import *\n",
    "sitecustomize.py": """
import importlib.util, sys, types
if not importlib.util.find_spec("triton"):
    sys.modules["triton.testing"] = types.SimpleNamespace(do_bench=None)
""",
}
HANGS_IN_FLOAT32_BACKWARD = """
import torch
from support.troubled_suite import hang

class SubMConv3d(SubMConv3d):
    def forward(self, x):
        out = super().forward(x)
        if out.features.requires_grad and out.features.dtype == torch.float32:
            out.features.register_hook(lambda _: hang())
        return out
"""


@pytest.fixture(scope="module")
def rows():
    return Suite(partial(Scenes, None, torch.device("cpu"), rehearsal=True)).rows()[0]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setattr(stages, "WORK", tmp_path / "work")


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_a_report_that_is_killed_in_a_row_keeps_every_earlier_one(number, rows, tmp_path):
    command = [sys.executable, ROOT / "test/gpu-report", tmp_path, "--rehearse", "--stages", "benchmarks"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = ""
        for line in process.stdout:
            output += line
            if rows[2] in line:  # the fourth row starts as the third is printed
                process.send_signal(number)
                break
        output += process.stdout.read()
    printed, summary = cells(output), (tmp_path / "summary.md").read_text()
    recorded = {each["row"]: each["ms"][OURS] for each in records(tmp_path)}
    assert process.returncode != 0 and rows[-1] not in recorded and "| benchmarks | unfinished |" in summary
    for row in rows[:3]:
        assert (
            float(printed[row][0]) == float(cells(summary)[row][0]) == pytest.approx(recorded[row], rel=0.01)
        )
    if number == signal.SIGTERM:  # which leaves time for the last table
        assert output.count(rows[0]) == 2


@pytest.mark.full
def test_a_peer_that_hangs_in_its_backward_pass_costs_only_its_own_time(tmp_path, capsys):
    for name, text in STAND_IN.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + HANGS_IN_FLOAT32_BACKWARD * name.endswith("pytorch.py"))
    out = tmp_path / "out"
    stage = real_stage(
        "spconv-triton", out / "times.jsonl", device="cpu", rehearsal=True, has_spconv_triton=True
    )
    command = [*stage.commands[""], "--only", "sweep, 32 channels", "--budget", "10"]
    path = os.pathsep.join([str(tmp_path), str(ROOT / "test")])
    assert report([replace(stage, commands={"": command}, environment={"PYTHONPATH": path})], out, 300) == 0

    before, hung, after = records(out)
    assert set(before["ms"]) == set(after["ms"]) == {OURS, "spconv-triton"} and set(hung["ms"]) == {OURS}
    assert hung["notes"] == ["spconv-triton does not run: it took over 10 s"]
    summary = (out / "summary.md").read_text()
    assert f"- {hung['row']}: {hung['notes'][0]}" in summary
    for table in (cells(capsys.readouterr().out), cells(summary)):
        for each in (before, hung, after):
            assert float(table[each["row"]][0]) == pytest.approx(each["ms"][OURS], rel=0.01)


@pytest.mark.full
def test_the_rehearsal_runs_every_stage_and_every_row(rows, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    metadata = {
        "METADATA": "Metadata-Version: 2.1\nName: spconv-triton\nVersion: 0\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(tmp_path / "spconv_triton-0-py3-none-any.whl", "w") as wheel:
        for name, text in STAND_IN.items():
            wheel.writestr(name, text)
        for name, text in metadata.items():
            wheel.writestr(f"spconv_triton-0.dist-info/{name}", text)
    out = tmp_path / "out"
    status = main([str(out), "--rehearse", "--prebuilt", "--peers", str(tmp_path)])
    output, summary = capsys.readouterr().out, (out / "summary.md").read_text()
    assert status == 0, summary
    assert {path.name for path in out.iterdir()} == FILES
    assert [cells(summary)[stage][0] for stage in stages.SECONDS] == ["passed"] * len(stages.SECONDS)

    made = records(out)
    assert all(each["rehearsal"] and each["device"] == "cpu" for each in made) and REHEARSAL in summary
    assert [each["row"] for each in made[: len(rows)]] == rows and rows[0].startswith("SparseUNet")
    assert [each["row"] for each in made if list(each.get("ms_by_threads", ())) == ["1", "4", "16"]] == list(
        THREAD_ROWS
    )

    ending = output[output.rindex(REHEARSAL) :]
    table = cells(ending)
    assert len(ending) < 10_000 and all(float(table[row][0]) > 0 for row in rows)
    timed = {(each["row"], contender) for each in made for contender in each.get("ms", ())}
    for row in rows:
        if re.match("(SparseUNet|Convolution).*, float(16|32)", row):
            assert {(row, "plain torch"), (row, "spconv-triton")} <= timed
        if re.match("FPS|Ball query|kNN", row):
            assert (row, "plain torch") in timed
    assert table[rows[0]][2].endswith("%")
