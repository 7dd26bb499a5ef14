"""No job and no peer can lose the benchmark its other rows."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import closing
from functools import partial

import pytest
import torch

from benchmarks.__main__ import run
from benchmarks.comparison import Comparison, Limits
from benchmarks.harness import OURS, best_turns
from benchmarks.scenes import Scenes
from benchmarks.suite import Suite
from benchmarks.table import three_digits
from benchmarks.tune_peer import Layer, layers
from support.native_build import ROOT
from support.troubled_suite import TroubledSuite

LIMITS = Limits(rounds=2, first_call=2, timing=10, hang=60)


@pytest.fixture(scope="module")
def comparison():
    with closing(Comparison(TroubledSuite, LIMITS)) as made:
        yield made


def test_a_peer_that_fails_disagrees_crashes_or_hangs_costs_only_itself(comparison):
    outcome = comparison.measure("troubled peers")
    assert set(outcome.ms) == {OURS, "sound"} and outcome.fastest_peer == "sound"
    assert outcome.ms["sound"] >= 2 and outcome.ratio == outcome.ms["sound"] / outcome.ms[OURS]
    assert "absent" not in outcome.peers and "hangs" in outcome.peers
    assert outcome.notes == [
        "raises does not run: RuntimeError: no luck",
        "hangs does not run: it took over 2 s",
        "crashes later stopped running: its process died",
    ]
    assert outcome.failures == ["wrong disagrees: AssertionError: 1 is not 2"]


def test_a_package_that_keeps_hanging_is_left_out(comparison):
    notes = [comparison.measure("a hanging peer").notes for _ in range(3)]
    assert notes[1] == ["hangs does not run: it took over 2 s"]
    assert notes[2] == ["hangs is left out, having run out of time 2 times"]


@pytest.mark.full
def test_a_job_that_raises_crashes_or_hangs_costs_only_its_row(tmp_path):
    record = tmp_path / "times.jsonl"
    args = Namespace(
        only="job", alone=True, peers=None, device="cpu", rehearse=False, record=record, out=tmp_path
    )
    with closing(Comparison(TroubledSuite, LIMITS._replace(hang=10))) as comparison:
        assert run(comparison, args) == 1
    records = {each["row"]: each for each in map(json.loads, record.read_text().splitlines())}
    assert (tmp_path / "table.md").read_text().splitlines()[4:] == [
        f"| first job | {three_digits(records['first job']['ms'][OURS])} |",
        "| job that raises | failed |",
        "| job that crashes | failed |",
        "| job that hangs | failed |",
        f"| last job | {three_digits(records['last job']['ms'][OURS])} |",
        "",
        "- job that raises: RuntimeError: no luck",
        "- job that crashes: its process died",
        "- job that hangs: it took over 10 s",
    ]


def test_a_slow_contender_sits_out_once_it_has_used_its_budget():
    results = iter([3, 2, 1])
    assert best_turns({"slow": lambda: time.sleep(0.2) or next(results)}, 3, budget=0.1) == {"slow": 3}


@pytest.mark.parametrize(("value", "text"), [(0.012345, "0.0123"), (1.2345, "1.23"), (1234.5, "1230")])
def test_times_have_three_significant_digits(value, text):
    assert three_digits(value) == text


@pytest.fixture(scope="module")
def suite():
    """With a GPU's rows."""
    yield Suite(partial(Scenes, None, torch.device("cpu"), rehearsal=True))
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False


@pytest.mark.parametrize(
    ("row", "contender", "in_convolutions", "in_products"),
    [
        ("Convolution with backward, sweep, 64 channels, float32", "plain torch", True, True),
        ("Convolution with backward, sweep, 64 channels, float32", OURS, True, False),
        ("Convolution with backward, sweep, 64 channels, full float32", "plain torch", False, False),
        ("SparseUNet inference, sweep, maps included, float32", "plain torch", True, True),
        ("PointNet++ training step, 8x4096, float32", "plain torch", True, False),
        ("kNN, 8192 points of 128 dimensions, k 20", "plain torch", True, False),
    ],
)
def test_peers_convolve_in_tf32_where_we_do_and_never_search_in_it(
    suite, row, contender, in_convolutions, in_products
):
    suite.ready(row, contender)
    assert (torch.backends.cudnn.conv.fp32_precision == "tf32") == in_convolutions
    assert (torch.backends.cuda.matmul.fp32_precision == "tf32") == in_products


def test_spconv_triton_is_tuned_once_for_each_shape_on_the_rows_that_it_will_meet():
    widths = list(enumerate((32, 64, 128, 256)))
    expected = [Layer(3, 4, 32), Layer(3, 512, 512, "sweep at 2.4 m")]
    expected += [Layer(3, width, width, level=level) for level, width in widths]
    expected += [Layer(3, 2 * width, width, level=level) for level, width in widths[:-1]]
    expected += [Layer(2, width, 2 * width, level=level) for level, width in widths[:-1]]
    assert sorted(layers()) == sorted(expected)


def test_the_command_times_the_chosen_rows(tmp_path):
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "--only",
        "voxelise sweep",
        "--rounds",
        "1",
        "--out",
        tmp_path,
    ]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    [row] = (tmp_path / "table.md").read_text().splitlines()[4:-1]
    assert row.startswith("| Voxelise sweep at 5 cm | ") and "| torch.unique |" in row
