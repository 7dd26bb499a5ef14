"""Run the ops and one training step on a scan, time them and draw the result."""

import argparse
import importlib.util
import os
from pathlib import Path

import torch

from .. import _C
from ._cloud import MIN_POINTS, Cloud, choose_scale, load_cloud
from ._device import add_device_option, choose_device
from ._errors import UserError
from ._pipeline import Step, run_pipeline

DEFAULT_PICTURE = Path("demo.png")
INSTALL_HINT = "needs the `plot` extra: pip install matplotlib"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scan", nargs="?", type=Path, metavar="SCAN", help="a point file (default: a generated street)"
    )
    parser.add_argument(
        "--columns",
        type=lambda text: [name.strip() for name in text.split(",")],
        metavar="NAME,...",
        help="the name of every column of a .bin or text SCAN, such as x,y,z,intensity; _ leaves one out",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE.png", help=f"the picture (default: {DEFAULT_PICTURE})"
    )
    add_device_option(parser)


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    picture = _choose_picture(args.out)
    cloud = load_cloud(args.scan, args.columns)
    print(_heading(cloud, device), end="\n\n", flush=True)

    xyz, scale = cloud.xyz.to(device), choose_scale(cloud.xyz)
    run_pipeline(xyz[:MIN_POINTS], scale._replace(picks=1))  # keeps one-off loading out of the times
    results = run_pipeline(xyz, scale)
    print(_table(results.steps), end="\n\n", flush=True)

    if picture is None:
        print(f"The picture {INSTALL_HINT}")
        return 0
    from ._picture import draw  # imports matplotlib

    png = draw(cloud, scale, results)
    try:
        picture.write_bytes(png)
    except OSError as error:
        raise _unwritable(picture, error) from error
    print(f"Wrote {picture}")
    return 0


def _choose_picture(out: Path | None) -> Path | None:
    """Where to draw, if anywhere. Whatever would stop the drawing is found now, before the work."""
    if importlib.util.find_spec("matplotlib") is None:
        if out is None:
            return None
        raise UserError(f"--out {INSTALL_HINT}")
    path = out or DEFAULT_PICTURE
    if path.suffix.lower() != ".png":
        raise UserError(f"--out must end in .png, got {path}")
    is_new = not os.path.lexists(path)
    try:
        path.open("ab").close()  # appending spares an earlier picture
    except OSError as error:
        raise _unwritable(path, error) from error
    if is_new:
        path.unlink()
    return path


def _unwritable(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot write {path}: {error.strerror}; choose another file with --out")


def _heading(cloud: Cloud, device: torch.device) -> str:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{_C.build_info()['cpu_isa']}, threads: {torch.get_num_threads()}"
    heading = f"{cloud.name}: {len(cloud.xyz):,} points on {device} ({hardware})"
    left_out = "; ".join(f"{count:,} {reason}" for reason, count in cloud.left_out.items())
    return f"{heading}\nLeft out: {left_out}" if left_out else heading


def _table(steps: list[Step]) -> str:
    rows = [("step", "settings", "output", "ms")]
    rows += [
        (step.name, step.settings, str(step.shape or ""), f"{step.seconds * 1e3:,.1f}") for step in steps
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map("{:{}{}}".format, row, "<<<>", widths)) for row in rows)
