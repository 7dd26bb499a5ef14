"""Labelling with the training example's checkpoints, with the arguments that a user would give."""

import signal
import sys
from dataclasses import asdict
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import points_kernels as pk
from support.native_build import ROOT
from support.scripts import run_script
from support.toolkit import package
from support.two_ranks import on_two_ranks

EXAMPLES = ROOT / "examples"
IDS = [2, 6, 17]


@pytest.fixture(scope="module")
def example():
    """The examples' modules, which import each other as a script's neighbours do."""
    package("tqdm"), package("matplotlib")
    names = "checkpoints", "label", "patches", "prediction", "scans"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield SimpleNamespace(**{name: import_module(name) for name in names})
    for path in EXAMPLES.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def label(example, monkeypatch, capsys):
    """Runs label.py in this process, and gives its exit status and the lines of its errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["label.py", *map(str, arguments), "--device", "cpu"])
        status = example.label.main()
        return status, [
            line for line in capsys.readouterr().err.splitlines() if line and "tile/s" not in line
        ]

    return run


def survey(count=3000, length=500):
    """A strip of land at map coordinates, to the centimetre, so that many points lie on a voxel's face."""
    rng = np.random.default_rng(0)
    xyz = (rng.random((count, 3)) * [length, 6, 3]).round(2) + np.array([7e5, 6.26e6, 90])
    return torch.from_numpy(xyz), torch.from_numpy(rng.integers(0, 60_000, count))


def untrained(example, model="sparse_unet", ids=IDS, **changes):
    """A network that is centred on the survey, so that its labels vary and depend on far points."""
    names = [f"class {id}" for id in ids]
    settings = example.checkpoints.Settings(model, names, ["intensity"], 0.5, [(3e4, 2e4)], 256, **changes)
    network, (xyz, intensity) = settings.network(), survey()
    inputs = example.scans.network_input(xyz, [intensity], torch.arange(len(xyz)), xyz[0], settings.scaling)
    for module in network.modules():
        if hasattr(module, "momentum"):
            module.momentum = 1.0
    with torch.no_grad():
        logits = network(*inputs, torch.zeros(len(xyz), dtype=torch.int64))
        next(network.children()).head.bias -= logits.mean(0)
    return network.eval(), settings


def save(path, network, settings):
    torch.save({"model": network.state_dict(), "settings": asdict(settings)}, path)
    return path


@pytest.fixture
def checkpoint(example, tmp_path):
    return save(tmp_path / "checkpoint.pt", *untrained(example))


def write_las(path, point_format=3):
    laspy, (xyz, intensity) = package("laspy"), survey()
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.01] * 3, [7e5, 6e6, 0]
    header.global_encoding.gps_time_type = laspy.header.GpsTimeType.STANDARD
    header.vlrs.append(laspy.VLR("LASF_Projection", 2112, "", b'PROJCS["Somewhere"]\0'))
    header.add_extra_dim(laspy.ExtraBytesParams("Deviation", "u2"))
    las = laspy.LasData(header)
    las.x, las.y, las.z = xyz.numpy().T
    las.intensity, las.Deviation, las.withheld = (
        intensity.numpy(),
        intensity.numpy() // 7,
        intensity.numpy() % 2,
    )
    las.gps_time = np.arange(len(xyz)) / 3
    path.parent.mkdir(exist_ok=True)
    las.write(path)
    return path


def whole_cloud(network, xyz, intensity, mean=3e4, deviation=2e4):
    """The U-Net's labels for all the points at once, with none of the example's own preparation."""
    xyz = (xyz - xyz.median(0).values).float()
    cells = pk.voxelize(xyz, 0.5)
    features = torch.stack([torch.ones(len(xyz)), xyz[:, 2], (intensity.double() - mean) / deviation], 1)
    with torch.no_grad():
        return network(xyz[cells.first], features[cells.first].float()).argmax(1)[cells.inverse]


@pytest.mark.parametrize("tile_size", [None, 40])
def test_tiles_give_the_labels_of_the_whole_cloud(example, monkeypatch, tile_size):
    monkeypatch.setattr(example.scans, "CHUNK", 500)  # as in a dense tile
    monkeypatch.setattr(example.prediction, "NARROW_TILE_POINTS", 1000)
    monkeypatch.setattr(example.prediction, "WIDE_TILE_POINTS", 1000)
    (network, settings), (xyz, intensity) = untrained(example), survey()
    expected = whole_cloud(network, xyz, intensity)
    assert expected.bincount().min() > 100
    sizes = []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    labels = example.prediction.predict(network, settings, xyz, [intensity], tile_size=tile_size)
    assert torch.equal(labels.long(), expected)
    assert len(sizes) >= 3 and max(sizes) < 0.9 * len(xyz)


def test_the_margin_is_the_unets_reach(example):
    network = example.checkpoints.Settings("sparse_unet", ["a"], [], 0.5, []).network().double().eval()
    along = torch.arange(-120.0, 136) + 0.5
    features = torch.rand(len(along), 2, dtype=torch.float64, requires_grad=True)
    logits = network(along[:, None] * torch.tensor([1, 0, 0]), features)
    logits[(along > 0) & (along < network.stride)].sum().backward()
    seen = along[features.grad.any(1)]
    for beyond in -seen.min(), seen.max() - network.stride:
        assert network.reach - 2 < beyond < network.reach


@pytest.mark.parametrize("model", ["sparse_unet", "pointnet2"])
def test_shares_of_the_tiles_make_up_the_whole(example, monkeypatch, model):
    monkeypatch.setattr(example.prediction, "TILE_PATCHES", 4)
    (network, settings), (xyz, intensity) = untrained(example, model), survey()
    whole, even, odd = (
        example.prediction.predict(network, settings, xyz, [intensity], tile_size=200, share=share)
        for share in (slice(None), slice(0, None, 2), slice(1, None, 2))
    )
    assert ((even < 0) != (odd < 0)).all() and (even >= 0).any() and (odd >= 0).any()
    assert torch.equal(even.maximum(odd), whole)


@pytest.mark.parametrize(("name", "point_format"), [("a.laz", 3), ("a.las", 7)])
def test_only_the_classes_change(example, label, tmp_path, name, point_format):
    laspy, (network, settings) = package("laspy"), untrained(example)
    source = write_las(tmp_path / name, point_format)
    assert label(save(tmp_path / "c.pt", network, settings), source, tmp_path / "out") == (0, [])
    before, after = laspy.read(source), laspy.read(tmp_path / "out" / name)
    expected = whole_cloud(network, torch.from_numpy(before.xyz), survey()[1])
    before.classification = np.array(IDS)[expected]
    assert before.points.array.tobytes() == after.points.array.tobytes()
    assert after.header.global_encoding.value == before.header.global_encoding.value
    assert [*after.header.scales, *after.header.offsets] == [0.01, 0.01, 0.01, 7e5, 6e6, 0]
    assert after.header.vlrs.get("WktCoordinateSystemVlr")[0].string == 'PROJCS["Somewhere"]'
    assert [path.name for path in (tmp_path / "out").iterdir()] == [name]


@pytest.mark.parametrize("model", ["sparse_unet", "pointnet2"])
def test_a_checkpoint_of_0_2_0_takes_its_fields_unscaled(example, label, tmp_path, model):
    (network, settings), (xyz, intensity) = untrained(example, model), survey()
    stored = {"classes": settings.classes, "model": model, "fields": ["intensity"], "spacing": 0.5}
    torch.save({"model": network.state_dict(), "settings": stored, "step": 1}, tmp_path / "old.pt")
    pk.io.write_points(tmp_path / "a.npy", xyz, {"intensity": (intensity.double() - 3e4) / 2e4})
    assert label(tmp_path / "old.pt", tmp_path / "a.npy", tmp_path / "b.npy", "--points", 256) == (0, [])
    expected = torch.tensor(IDS)[example.prediction.predict(network, settings, xyz, [intensity])]
    assert pk.io.read_points(tmp_path / "b.npy").fields["classification"].tolist() == expected.tolist()


def test_points_that_are_not_finite_stay_and_keep_their_class(example, label, tmp_path):
    network, settings = untrained(example, ids=[-4, 40, 300], label_field="kind")
    xyz, intensity = survey()
    xyz[0, 0], xyz[9, 2] = torch.nan, torch.inf
    finite, kind = xyz.isfinite().all(1), torch.full((len(xyz),), 7, dtype=torch.uint8)
    pk.io.write_points(tmp_path / "a.npy", xyz, {"kind": kind, "intensity": intensity})
    files = save(tmp_path / "c.pt", network, settings), tmp_path / "a.npy", tmp_path / "b.npy"
    expected = torch.tensor([-4, 40, 300])[whole_cloud(network, xyz[finite], intensity[finite])]
    for field, options, others in ("kind", ["--picture"], 7), ("guess", ["--field", "guess"], -1):
        assert label(*files, *options) == (0, [])
        result = pk.io.read_points(tmp_path / "b.npy")
        torch.testing.assert_close(result.xyz, xyz, rtol=0, atol=0, equal_nan=True)
        assert result.fields[field][finite].tolist() == expected.tolist()
        assert result.fields[field][~finite].tolist() == [others] * 2
    assert (tmp_path / "b.npy.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_skips_what_is_done_or_no_scan_and_goes_on_after_a_bad_file(label, checkpoint, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    for path in source / "b.laz", source / "c.LAS":
        write_las(path)
    (source / "old.las").mkdir(), target.mkdir()
    for path in *(source / name for name in ("a.laz", "._b.laz", "b.lax", "notes.txt")), target / "b.laz":
        path.write_text("words")
    status, errors = label(checkpoint, source, target)
    assert status == 1 and len(errors) == 1 and "a.laz: not a LAS or LAZ file" in errors[0]
    assert sorted(path.name for path in target.iterdir()) == ["b.laz", "c.LAS"]
    assert (target / "b.laz").read_text() == "words"
    assert label(checkpoint, source, tmp_path / "some", "--pattern", "b*z") == (0, [])
    assert [path.name for path in (tmp_path / "some").iterdir()] == ["b.laz"]


def test_names_as_other_programs_have_them(label, checkpoint, tmp_path):
    source = write_las(tmp_path / "in" / "a.copc.laz")
    assert label(checkpoint, source.parent, tmp_path / "out", "--field", "Classification") == (0, [])
    fields = pk.io.read_points(tmp_path / "out" / "a_copc.laz").fields
    assert list(fields) == list(pk.io.read_points(source).fields)
    assert fields["classification"].unique().tolist() == IDS


def test_a_bad_scan_gets_one_line_before_any_work(example, label, checkpoint, tmp_path):
    xyz, intensity = survey(50)
    pk.io.write_points(tmp_path / "bare.npy", xyz)
    pk.io.write_points(tmp_path / "wide.npy", xyz, {"intensity": intensity[:, None].expand(-1, 2)})
    pk.io.write_points(tmp_path / "void.npy", xyz * torch.nan, {"intensity": intensity})
    high_ids = save(tmp_path / "high.pt", *untrained(example, ids=[2, 6, 65]))
    source, target = write_las(tmp_path / "a.laz"), tmp_path / "b.laz"
    target.write_text("earlier")
    for arguments, message in [
        ((checkpoint, tmp_path / "bare.npy", target), "lacks the fields ['intensity']"),
        ((checkpoint, tmp_path / "wide.npy", target), "has 2 values a point"),
        ((checkpoint, tmp_path / "void.npy", target), "has no finite points"),
        ((checkpoint, source, tmp_path / "b.e57"), "b.e57: cannot write this extension"),
        ((checkpoint, source, target, "--tile-size", 0.001), "the tile size must be at least 16"),
        ((high_ids, source, target), "the checkpoint's classes are [2, 6, 65]"),
    ]:
        status, errors = label(*arguments)
        assert status == 1 and len(errors) == 1 and message in errors[0], errors
    assert target.read_text() == "earlier"


def test_bad_arguments_are_named(label, checkpoint, tmp_path):
    source = write_las(tmp_path / "in" / "a.laz")
    for arguments, message in [
        ((tmp_path / "absent.pt", source, tmp_path / "b.laz"), "No such file.*absent.pt"),
        ((checkpoint, tmp_path / "absent.laz", source), r"(No such file|WinError 2\]).*absent.laz"),
        ((source, source, tmp_path / "b.laz"), "is not a checkpoint"),
        ((checkpoint, source, source), "would be written over"),
        ((checkpoint, source.parent, source.parent), "would be written over"),
        ((checkpoint, source.parent, checkpoint), "must be one too"),
        ((checkpoint, tmp_path, tmp_path / "out"), "has no LAS, LAZ, PLY or PCD files"),
        (
            (checkpoint, source, tmp_path / "b.laz", "--tile-size", 0),
            "--tile-size must be finite and above 0",
        ),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            label(*arguments)


def test_ctrl_c_leaves_an_earlier_result_whole(checkpoint, tmp_path):
    source, target = write_las(tmp_path / "a.laz"), tmp_path / "out" / "a.laz"
    target.parent.mkdir(), target.write_text("earlier")
    (tmp_path / "interrupt.py").write_text(f"""
import os, runpy, signal, sys
def fsync(file):  # the last step of writing; the trial's few points get through
    if os.fstat(file).st_size > 10_000:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.raise_signal(signal.SIGINT)
os.fsync = fsync
sys.path.insert(0, {str(EXAMPLES)!r})
runpy.run_path({str(EXAMPLES / "label.py")!r}, run_name="__main__")
""")
    result = run_script(tmp_path / "interrupt.py", checkpoint, source, target, "--device", "cpu")
    assert result.returncode == 128 + signal.SIGINT and "Traceback" not in result.stderr
    assert "1/1" in result.stderr
    assert [path.read_text() for path in target.parent.iterdir()] == ["earlier"]


@pytest.mark.full
def test_two_ranks_write_the_files_of_one(label, checkpoint, tmp_path):
    source = write_las(tmp_path / "in" / "b.laz").parent
    (source / "a.laz").write_text("damaged")
    label(checkpoint, source, tmp_path / "one", "--tile-size", 100)
    options = "--tile-size", "100", "--device", "cpu"
    result = on_two_ranks(EXAMPLES / "label.py", checkpoint, source, tmp_path / "two", *options)
    assert result.returncode and result.stderr.count("error: ") == 1 and "3/3" in result.stderr
    assert (tmp_path / "two" / "b.laz").read_bytes() == (tmp_path / "one" / "b.laz").read_bytes()


def test_a_patch_from_a_tile_is_the_nearest_points_of_the_whole_scan(example):
    xyz, _ = survey(30_000, 3000)
    xyz[:20, 0] += torch.arange(20) * 900  # these have no patch within their tile
    scan = example.scans.Scan(xyz, [], torch.zeros(len(xyz), dtype=torch.int64))
    tiled = example.patches.TiledScan(scan, 0.1, [], 300)
    assert len(tiled.tiles) > 10
    for row in *range(0, len(tiled.xyz), 2000), len(tiled.xyz) - 1:
        assert torch.equal(tiled.nearest(row, 300), pk.knn(tiled.xyz, tiled.xyz[row, None], 300).idx[0])
