import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import points_kernels as pk
from points_kernels.cli import main
from points_kernels.cli._cloud import choose_scale, tidy


def hill(count=1500):
    xy = np.random.default_rng(0).uniform(-5, 5, (count, 2))
    return np.column_stack([xy, np.cos(xy).sum(1)])


@pytest.fixture(autouse=True)
def scan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("hill.xyz", np.vstack([hill(), [np.nan] * 3]))


def test_info_runs_as_a_module():
    command = [sys.executable, "-m", "points_kernels", "info"]
    text = subprocess.check_output(command, cwd=Path(pk.__file__).parents[1], text=True)
    assert pk.__version__ in text and torch.__version__ in text and "instruction set" in text


def test_demo_prints_its_table_and_draws(capsys):
    imread = pytest.importorskip("matplotlib.image").imread
    assert main(["demo", "hill.xyz", "--out", "hill.png"]) == 0
    text = capsys.readouterr().out
    assert "1,500 points" in text and "1 not finite" in text and "SparseUNet backward" in text
    assert imread("hill.png")[..., :3].std() > 0.1


def test_demo_needs_no_extra_until_a_picture_is_asked_for(capsys, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util,
        "find_spec",
        lambda name, *rest: None if name == "matplotlib" else find_spec(name, *rest),
    )
    assert main(["demo", "hill.xyz"]) == 0
    assert "`plot` extra" in capsys.readouterr().out and not Path("demo.png").exists()
    assert main(["demo", "hill.xyz", "--out", "hill.png"]) == 2
    assert "`plot` extra" in capsys.readouterr().err


def test_demo_takes_the_columns_of_an_ambiguous_scan(capsys):
    np.column_stack([hill(), hill() + 100]).astype("<f4").tofile("six.bin")
    assert main(["demo", "six.bin"]) == 2
    assert "--columns" in capsys.readouterr().err
    assert main(["demo", "six.bin", "--columns", "x,y,z,_,_,gain"]) == 0
    assert "1,500 points" in capsys.readouterr().out


def test_lengths_follow_the_unit_of_the_scan():
    metres, millimetres = (choose_scale(tidy("", torch.tensor(hill() * unit)).xyz) for unit in (1, 1000))
    assert millimetres.radius == pytest.approx(1000 * metres.radius)
    assert millimetres.voxel_size == pytest.approx(1000 * metres.voxel_size)


def test_georeferenced_points_keep_their_precision():
    xyz = torch.tensor(hill() + np.array([7e5, 6.26e6, 100]))
    cloud = tidy("", xyz)
    torch.testing.assert_close(cloud.xyz.double() + cloud.origin, xyz, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["demo", "absent.ply"], "absent.ply"),
        (["demo", "cut.bin"], "cut.bin"),
        (["demo", "notes.docx"], "notes.docx"),
        (["demo", "few.xyz"], "at least 256 finite points, found 5"),
        (["demo", "hill.xyz", "--device", "tpu"], "unknown device 'tpu'"),
        (["demo", "hill.xyz", "--device", "cuda:99"], "cuda:99 is not available"),
        (["demo", "hill.xyz", "--out", "hill.jpg"], "--out"),
        (["demo", "hill.xyz", "--out", "absent/hill.png"], f"absent{os.sep}hill.png|`plot` extra"),
        (["demo", "hill.xyz", "--columns", "x,y"], "must name x, y and z"),
        (["demo", "hill.xyz", "--columns", "x,y,z,gain"], "4 names, but line 1 has 3 values"),
        (["demo", "--columns", "x,y,z"], "--columns describes a SCAN"),
        (["dance"], "invalid choice"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, cause):
    Path("cut.bin").write_bytes(bytes(16 * 300 + 6))
    Path("notes.docx").write_bytes(b"PK\3\4")
    np.savetxt("few.xyz", hill(5))
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and any(part in line for part in cause.split("|"))
