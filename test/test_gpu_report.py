"""The report survives its stages, and its stages' patterns find what their tools print."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_report import runner
from gpu_report.main import main
from gpu_report.runner import ROOT, Stage, run_stage
from gpu_report.stages import SECONDS, Setting, stages
from gpu_report.summary import OURS, times
from support.reports import FACTS, FILES, cells, real_stage, records, report

HANG_WITH_A_CHILD = """
import subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
open(sys.argv[1], "w").write(str(child.pid))
print("[float16] the case that hangs")
time.sleep(600)
"""


def script(text, *arguments):
    return {"": [sys.executable, "-c", text, *map(str, arguments)]}


def has_ended(pid):
    for _ in range(100):
        stat = Path(f"/proc/{pid}/stat")
        if not stat.exists() or stat.read_text().split()[2] == "Z":
            return True
        time.sleep(0.05)
    return False


def test_a_stage_that_fails_hangs_or_lacks_its_tool_costs_only_itself(tmp_path):
    out, pid = tmp_path / "out", tmp_path / "pid"
    chosen = [
        Stage("before", 3, script("print('| a row |')"), result=r"^\|"),
        Stage("hangs", 3, script(HANG_WITH_A_CHILD, pid)),
        Stage("fails", 3, script("print('Error in case A'); print('Error in case B'); exit(3)")),
        Stage("lacks", 3, {"": ["no-such-sanitizer", "--tool=memcheck"]}),
        Stage("after", 3, script("print('| another row |')"), result=r"^\|"),
    ]
    began = time.monotonic()
    assert report(chosen, out, 15) == 1
    assert time.monotonic() - began < 15 and has_ended(pid.read_text())

    summary = (out / "summary.md").read_text()
    for expected in [
        "- GPU: A card",
        "| before | passed |",
        "| hangs | FAILED: stopped after ",
        "| fails | FAILED: exit status 3 |",
        "| lacks | FAILED: no-such-sanitizer was not found |",
        "| after | passed |",
        "[float16] the case that hangs",
        "- Error in case A\n- Error in case B",
        "| a row |",
        "| another row |",
    ]:
        assert expected in summary
    assert {path.name for path in out.iterdir()} == FILES
    log = (out / "log.txt").read_text()
    assert "the case that hangs\n## fails\n" in log and log.endswith("| another row |\n")


def test_the_summary_is_there_while_a_stage_runs(tmp_path):
    peek = script("import sys; print(open(sys.argv[1]).read())", tmp_path / "summary.md")
    assert report([Stage("first", 9, script("")), Stage("second", 9, peek)], tmp_path, 18) == 0
    seen = (tmp_path / "log.txt").read_text()
    assert "| first | passed |" in seen and "| second | unfinished |" in seen


def test_a_slow_build_borrows_from_later_stages_and_a_failed_one_ends_the_report(tmp_path):
    build, later = replace(real_stage("build"), seconds=0.1), Stage("later", 60, script(""))
    assert report([replace(build, commands={"": ["sleep", "1"]}), later], tmp_path, 60) == 0
    assert report([replace(build, commands={"": ["false"]}), later], tmp_path, 60) == 1
    assert "| later | not reached |" in (tmp_path / "summary.md").read_text()


def test_a_second_run_keeps_the_first_runs_times_out_of_its_summary_but_on_disk(tmp_path):
    for row in ("earlier", "later"):
        line = json.dumps({"row": row, "ms": {OURS: 1}, "rehearsal": False})
        append = script(
            "import sys; print(sys.argv[2], file=open(sys.argv[1], 'a'))", tmp_path / "times.jsonl", line
        )
        report([Stage("benchmarks", 30, append)], tmp_path, 30)
    assert [each["row"] for each in records(tmp_path)] == ["earlier", "later"]
    assert {"earlier", "later"} & set(cells((tmp_path / "summary.md").read_text())) == {"later"}


def test_the_table_sets_each_row_against_its_fastest_peer_of_any_stage():
    both = {"peers": ["plain", "tuned"], "rehearsal": False}
    table = cells(
        times(
            [
                {"row": "compared", "ms": {OURS: 1.1}, **both},
                {"row": "compared", "profile": {"wall_ms": 2, "kernel_ms": 1.5, "host_ms": 0.5}, **both},
                {"row": "compared", "ms": {OURS: 1, "plain": 5}, **both},
                {"row": "compared", "ms": {OURS: 2, "tuned": 3}, **both},
                {"row": "half compared", "ms": {OURS: 1234.5, "plain": 2469}, **both},
                {"row": "broken", "ms": {}, **both},
            ]
        )
    )
    assert table["compared"] == ["2", "1.5", "25%", "tuned", "3", "1.5x"]
    assert table["half compared"] == ["1230", "", "", "plain", "2470", "2x*"]
    assert table["broken"][0] == "failed"


def test_a_log_stops_growing_but_later_failures_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "MAX_LOG_BYTES", 10_000)
    flood = script(
        "import sys; sys.stdout.buffer.write(b'\\xff' * 10**6); print('\\nError at last'); exit(1)"
    )
    outcome = run_stage(Stage("flood", 30, flood), 30, tmp_path / "log")
    assert (tmp_path / "log").stat().st_size < 20_000 and outcome.failures == ["Error at last"]


def test_our_times_come_first_and_every_time_within_nine_minutes():
    available = stages(Setting(sys.executable, Path("times.jsonl"), has_spconv_triton=True))
    names = [stage.name for stage in available]
    assert names == list(SECONDS) and names[:2] == ["build", "benchmarks"] and SECONDS["benchmarks"] <= 60
    assert names[-2:] == ["tests", "sanitizer"] and sum(stage.seconds for stage in available[:-2]) < 9 * 60
    assert len(names) * (runner.MAX_LOG_BYTES + 4 * runner.MAX_LINE_BYTES) < 16 << 20


@pytest.mark.full
def test_failing_tests_are_named_and_one_fault_spoils_no_other(tmp_path):
    """The real stage's options, on tests whose GPU stops for good in the process that runs `test_faults`."""
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = gpu\n")
    (tmp_path / "test_cases.py").write_text("""
import pytest, torch
pytestmark = pytest.mark.gpu
torch.cuda.synchronize = lambda: None

def stopped():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_faults():
    torch.cuda.synchronize = stopped

def test_is_wrong():
    assert False

@pytest.mark.parametrize("number", range(6))
def test_is_sound(number):
    torch.cuda.synchronize()
""")
    stage = real_stage("tests")
    command = [*stage.commands[""], "-n", "1", "-p", "support.gpu_guard", str(tmp_path)]
    stage = replace(stage, commands={"": command}, environment={"PYTHONPATH": str(ROOT / "test")})
    outcome = run_stage(stage, 200, tmp_path / "log")
    named = {line.split("::")[1].split()[0] for line in outcome.failures}
    assert named == {"test_faults", "test_is_wrong"} and "7 passed" in outcome.results[0]


def test_checks_failures_and_totals_reach_the_summary(tmp_path):
    faulty = """
import torch
from points_kernels.cli import _check, main
_check.cases = lambda *_: [_check.Case("drifting", torch.rand_like, (torch.ones(3),))]
exit(main(["check", "--device", "cpu", "--quick", "--only", "float64"]))
"""
    outcome = run_stage(replace(real_stage("check"), commands=script(faulty)), 100, tmp_path / "log")
    [failure] = outcome.failures
    assert failure.startswith("MISMATCH: drifting, float64") and outcome.results == ["float64   0 of 1 agree"]


@pytest.fixture
def python_with_a_gpu(tmp_path, monkeypatch):
    """Stands in for Python. It answers the probe, and otherwise prints its arguments, or hangs if told to."""
    python = tmp_path / "python"
    python.write_text(f"""#!/bin/sh
[ "$1" = -c ] && echo '{json.dumps(FACTS)}' && exit
[ -n "$HANG" ] && echo $$ > "$HANG" && exec sleep 600
echo "ran $@ with $PYTHONPATH"
""")
    python.chmod(0o755)
    monkeypatch.setenv("PYTHON", str(python))
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_the_command_runs_the_chosen_stages_on_the_given_folders(python_with_a_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("my scans", "my wheels"):
        Path(folder).mkdir()
    Path("my wheels/peer.whl").touch()
    assert main(["out", "--scans", "my scans", "--peers", "my wheels", "--stages", "benchmarks,peers"]) == 0
    alone, installed, compared = re.findall("^ran .*", Path("out/log.txt").read_text(), re.MULTILINE)
    assert (
        f"{tmp_path}/my scans --device cuda --record {tmp_path}/out/times.jsonl" in alone
        and "--alone" in alone
    )
    assert "--no-index" in installed and f"{tmp_path}/my wheels/peer.whl" in installed
    assert (
        f"{tmp_path}/my scans --device cuda" in compared and f"with {ROOT}/build/gpu-report/peers" in compared
    )


def test_ending_the_command_ends_its_stage(python_with_a_gpu, tmp_path):
    pid = tmp_path / "pid"
    command = [sys.executable, ROOT / "test/gpu-report", tmp_path / "out"]
    process = subprocess.Popen(command, env=os.environ | {"HANG": str(pid)})
    while process.poll() is None and not (pid.exists() and pid.read_text()):
        time.sleep(0.05)
    process.terminate()
    assert process.wait(30) == 128 + signal.SIGTERM and has_ended(pid.read_text().strip())
    assert "| build | unfinished |" in (tmp_path / "out/summary.md").read_text()


def test_a_signal_just_as_a_stage_starts_ends_it_too(tmp_path, monkeypatch):
    start, started = subprocess.Popen, []

    def start_and_interrupt(*arguments, **options):
        started.append(start(*arguments, **options))
        signal.raise_signal(signal.SIGTERM)
        return started[0]

    monkeypatch.setattr(subprocess, "Popen", start_and_interrupt)
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        with pytest.raises(SystemExit):
            run_stage(Stage("sleeps", 30, {"": ["sleep", "30"]}), 30, tmp_path / "log")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert started[0].poll() == -signal.SIGKILL


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable}
    command = [ROOT / "test/gpu-report", tmp_path / "out"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    [line] = (result.stdout + result.stderr).splitlines()
    assert result.returncode == 2 and "finds no CUDA device" in line and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--stages", "check,dance"], "unknown stage 'dance'; the stages are build, benchmarks, check"),
        (["--scans", "absent"], "absent is not a folder"),
        (["--peers", "."], "holds no wheels"),
        (["--time-scale", "nan"], "--time-scale must be above 0"),
    ],
)
def test_mistakes_are_named(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        main(["out", *arguments])
    assert cause in capsys.readouterr().err
