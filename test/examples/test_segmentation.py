"""Short runs of the example, with the arguments that a user would give."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import points_kernels as pk
from support.scripts import run_script
from support.toolkit import package
from support.two_ranks import on_two_ranks

ROOT = Path(__file__).parents[2]
SHORT = "--device", "cpu", "--spacing", "0.5", "--points", "1024"


def run(out, *arguments, launcher=run_script, succeeds=True):
    package("tqdm"), package("matplotlib")
    result = launcher(ROOT / "examples/segmentation.py", "--out", out, *SHORT, *arguments)
    assert (result.returncode == 0) == succeeds, result.stderr
    return result


def checkpoint(out):
    state = torch.load(out / "checkpoint.pt")
    return state["step"], state["model"], state["optimiser"]["state"]


@pytest.fixture
def own_scans(tmp_path):
    """Floors and walls at map coordinates, labelled by a field in one scan and by a file in the other."""
    rng = np.random.default_rng(0)
    labels = rng.choice([0, 40, 50], 1500)
    xyz = rng.random((1500, 3)) * np.where(labels[:, None] == 50, [20, 0, 9], [20, 20, 0]) + [7e5, 6e6, 90]
    xyz[5] = np.nan
    np.savetxt(tmp_path / "a.txt", np.c_[xyz, labels], header="x y z label", comments="")
    np.save(tmp_path / "b.npy", xyz[:900])
    (labels[:900] | 7 << 16).astype("<u4").tofile(tmp_path / "b.label")
    return "--train", tmp_path / "a.txt", "label", "--test", tmp_path / "b.npy", tmp_path / "b.label"


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "steps", "flags"),
    [
        ("sparse_unet", 30, ["--amp"]),
        # After 30 steps its accuracy still moves by 30 points from seed to seed.
        ("pointnet2", 80, ["--workers", "1", "--vary-size", "0.5"]),
    ],
)
def test_beats_the_majority_class_on_generated_scenes(tmp_path, model, steps, flags):
    result = run(tmp_path, "--model", model, "--steps", str(steps), *flags)
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores[model]["accuracy"] > scores["majority class"]["accuracy"] + 10
    assert scores[model]["mIoU"] > 2 * scores["majority class"]["mIoU"]
    assert "IoU of road" in result.stdout
    assert f"{steps}/{steps}" in result.stderr
    assert (tmp_path / "prediction.png").read_bytes().startswith(b"\x89PNG")


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, own_scans):
    arguments = *own_scans, "--ignore", "0", "--steps", "4"
    run(tmp_path / "whole", *arguments)
    run(tmp_path / "parts", *arguments, "--stop-after", "2")
    assert checkpoint(tmp_path / "parts")[0] == 2
    result = run(tmp_path / "parts", *arguments, "--resume")
    torch.testing.assert_close(checkpoint(tmp_path / "parts"), checkpoint(tmp_path / "whole"), rtol=0, atol=0)
    assert [line.split()[3] for line in result.stdout.splitlines() if line.startswith("IoU")] == ["40", "50"]


def test_predictions_are_saved_in_the_scans_own_coordinates_and_ids(tmp_path, own_scans):
    plyfile = package("plyfile")
    run(tmp_path, *own_scans, "--ignore", "0", "--steps", "2", "--save-as", "ply")
    saved = plyfile.PlyData.read(tmp_path / "prediction_1.ply")["vertex"]
    xyz, labels = np.load(tmp_path / "b.npy"), np.fromfile(tmp_path / "b.label", "<u4").astype(int) & 0xFFFF
    finite = np.isfinite(xyz).all(1)
    np.testing.assert_array_equal(np.column_stack([saved[axis] for axis in "xyz"]), xyz[finite])
    np.testing.assert_array_equal(saved["truth"], np.where(labels == 0, -1, labels)[finite])
    assert set(saved["prediction"]) <= {40, 50}
    accuracy = json.loads((tmp_path / "scores.json").read_text())["sparse_unet"]["accuracy"]
    assert 100 * (saved["prediction"] == saved["truth"])[saved["truth"] >= 0].mean() == pytest.approx(
        accuracy
    )
    assert len(set(zip(saved["prediction"], saved["red"], strict=True))) == len(set(saved["prediction"]))


def test_fields_are_scaled_and_label_py_gives_the_labels_that_were_scored(tmp_path, own_scans):
    xyz, fields = pk.io.read_points(tmp_path / "a.txt")
    gain = torch.randint(1000, (len(xyz),)).double()
    gain[9] = torch.nan
    for name, values in ("small", gain), ("large", 64 * gain):
        scan = tmp_path / f"{name}.npy", "label"
        pk.io.write_points(scan[0], xyz, fields | {"gain": values, "level": torch.ones(len(xyz))})
        options = "--fields", "gain", "level", "--steps", "2", "--save-as", "npy"
        run(tmp_path / name, "--train", *scan, "--test", *scan, *options)
    torch.testing.assert_close(checkpoint(tmp_path / "large"), checkpoint(tmp_path / "small"), rtol=0, atol=0)
    finite, saved = xyz.isfinite().all(1), tmp_path / "large" / "checkpoint.pt"
    known = values[finite & values.isfinite()].numpy()
    scaling = torch.load(saved)["settings"]["scaling"]
    assert scaling == [pytest.approx((known.mean(), known.std())), (1, 1)]

    result = run_script(ROOT / "examples/label.py", saved, scan[0], tmp_path / "out.npy", "--device", "cpu")
    assert result.returncode == 0, result.stderr
    scored = np.load(tmp_path / "large" / "prediction_1.npy")["prediction"]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy")["label"][finite], scored)


def test_columns_name_a_scan_without_a_header(tmp_path):
    np.savetxt(
        tmp_path / "a.txt", np.c_[np.arange(600) % 2 + 7, np.random.default_rng(0).random((600, 3)) * 9]
    )
    scan = tmp_path / "a.txt", "kind"
    result = run(tmp_path, "--train", *scan, "--test", *scan, "--columns", "kind,x,y,z", "--steps", "1")
    assert "IoU of class 8" in result.stdout


def test_a_point_without_a_voxel_gets_zero_logits():
    network = runpy.run_path(str(ROOT / "examples/networks.py"))["VoxelNetwork"](2, 3, spacing=0.1).eval()
    xyz = torch.rand(200, 3)
    xyz[7] = torch.nan
    logits = network(xyz, torch.ones(200, 2), torch.zeros(200, dtype=torch.int64))
    assert (logits == 0).all(1).nonzero().tolist() == [[7]]


@pytest.mark.full
def test_two_ranks_see_the_batch_of_one(tmp_path, own_scans):
    run(tmp_path / "one", *own_scans, "--steps", "1", "--batch-size", "2")
    result = run(tmp_path / "two", *own_scans, "--steps", "1", "--batch-size", "1", launcher=on_two_ranks)
    assert result.stdout.count("mIoU") == 1
    one, two = (checkpoint(tmp_path / name)[1] for name in ("one", "two"))
    statistics = [name for name in one if "running" in name]
    torch.testing.assert_close(*([state[name] for name in statistics] for state in (two, one)))


def test_a_checkpoint_is_not_overwritten_by_accident(tmp_path):
    (tmp_path / "checkpoint.pt").touch()
    assert "pass --resume, or another --out" in run(tmp_path, succeeds=False).stderr


def test_labels_must_match_their_scan(tmp_path, own_scans):
    stderr = run(tmp_path, *own_scans, "--test", own_scans[1], own_scans[-1], succeeds=False).stderr
    assert "has 1500 points, but" in stderr
    assert "Traceback" not in stderr
