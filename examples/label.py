"""Labels a scan, or a folder of scans, with a checkpoint from segmentation.py.

    python examples/label.py runs/sparse_unet/checkpoint.pt new.laz labelled.laz --picture
    torchrun --standalone --nproc-per-node 2 examples/label.py runs/sparse_unet/checkpoint.pt new/ labelled/

The result has the scan's own points, order, fields and header, and only the classes change. It needs
tqdm, and matplotlib for a picture.
"""

import argparse
import math
import re
import sys
import tempfile
from pathlib import Path

import torch
from checkpoints import Settings, load_checkpoint
from networks import PointNetwork, VoxelNetwork
from options import LOCAL_RANK, RANK, RANKS, USER_ERRORS, add_shared_options, positive
from prediction import predict
from scans import UNLABELLED, class_ids, columns_of, finite_rows
from torch import Tensor, distributed

import points_kernels as pk

# The other formats' extensions, such as .txt and .csv, are also those of a survey's notes.
SCAN_SUFFIXES = (".las", ".laz", ".ply", ".pcd")
STANDARD_FIELD = "classification"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT")
    add("source", type=Path, metavar="IN", help="a scan, or a folder of them")
    add("target", type=Path, metavar="OUT", help="the file or folder to write")
    add("--picture", action="store_true", help="also draw each result, as its name with .png added")
    add("--field", metavar="NAME", help="where the classes go (default: as in training, or classification)")
    add("--pattern", metavar="GLOB", help="which of a folder's files to take (default: LAS, LAZ, PLY, PCD)")
    add("--tile-size", type=float, metavar="LENGTH", help="for the U-Net (default: from the scan's density)")
    add("--points", type=positive, help="points per patch, for PointNet++ (default: as in training)")
    add_shared_options(parser)
    return parser.parse_args()


def result_name(scan: Path) -> str:
    """A COPC file becomes a plain LAZ, but programs choose their COPC reader by the ending .copc.laz."""
    return re.sub(r"\.(copc\.laz)$", r"_\1", scan.name, flags=re.IGNORECASE)


def files_to_label(source: Path, target: Path, pattern: str | None) -> list[tuple[Path, Path]]:
    """Each scan, and where its result goes. A result appears only once it is whole, so it means done."""
    if source.is_dir():
        files = [path for path in sorted(source.iterdir()) if path.is_file() and path.name[0] != "."]
        if pattern:
            files = [path for path in files if path.match(pattern)]
        else:
            files = [path for path in files if path.suffix.lower() in SCAN_SUFFIXES]
        if not files:
            raise ValueError(f"{source} has no {pattern or 'LAS, LAZ, PLY or PCD'} files; see --pattern")
        if target.exists() and not target.is_dir():
            raise ValueError(f"{source} is a folder, so {target} must be one too")
        pairs = [(path, target / result_name(path)) for path in files]
    else:
        pairs = [(source, target / result_name(source) if target.is_dir() or not target.suffix else target)]
    for scan, result in pairs:
        if result.exists() and result.samefile(scan):
            raise ValueError(f"{scan} would be written over, and its classes lost; choose another OUT")
    if not source.is_dir():
        return pairs
    remaining = [(scan, result) for scan, result in pairs if not result.exists()]
    if len(remaining) < len(pairs) and RANK == 0:
        print(f"Skipping {len(pairs) - len(remaining)} of {len(pairs)} files, which are already in {target}")
    return remaining


def choose_field(scan: pk.io.Scan, asked: str | None, trained_on: str | None) -> str:
    """A scan's fields are in lower case, whereas PDAL and viewers show names such as Classification."""
    if asked:
        return asked.lower() if asked not in scan.fields and asked.lower() in scan.fields else asked
    return trained_on if trained_on and trained_on in scan.fields else STANDARD_FIELD


def with_classes(scan: pk.io.Scan, field: str, labels: Tensor, ids: list[int]) -> dict[str, Tensor]:
    """The scan's fields with new classes. A point that is not finite keeps its old class, or gets -1."""
    old = scan.fields.get(field, torch.tensor([UNLABELLED], dtype=torch.int32))
    if old.dim() != 1:
        raise ValueError(f"the field {field!r} is a vector, so it cannot hold classes; see --field")
    numbers = torch.tensor(ids)
    if numbers.to(old.dtype).tolist() == ids:
        numbers = numbers.to(old.dtype)
    new = numbers.index_select(0, labels.clamp(min=0))
    return scan.fields | {field: new.where(labels != UNLABELLED, old)}


def check_can_write(target: Path, scan: pk.io.Scan, field: str, ids: list[int]) -> None:
    """Writes a point of each class, so that what would stop the writing is found before the work."""
    rows = finite_rows(scan.xyz).byte().argmax().expand(len(ids))
    trial = scan._replace(xyz=scan.xyz[rows], fields={name: x[rows] for name, x in scan.fields.items()})
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
        path, hint = Path(folder, target.name), ""
        try:
            pk.io.write_points(path, *trial, like=scan)
            hint = f" (the checkpoint's classes are {ids}, and --field says where they go)"
            pk.io.write_points(
                path, trial.xyz, with_classes(trial, field, torch.arange(len(ids)), ids), like=scan
            )
        except (ValueError, ImportError) as error:
            raise ValueError(str(error).replace(str(path), str(target)) + hint) from error


def read(path: Path, settings: Settings, columns: list[str] | None) -> tuple[pk.io.Scan, list[Tensor]]:
    """The scan, and the columns that the network takes. Only the rank that writes needs the other fields."""
    scan = pk.io.read_points(
        path, columns=columns, fields=None if RANK == 0 else settings.fields, parallel=True
    )
    if missing := [name for name in settings.fields if name not in scan.fields]:
        raise ValueError(
            f"{path} lacks the fields {missing} that the checkpoint needs; it has {[*scan.fields]}"
        )
    features = columns_of(scan.fields, settings.fields)
    if len(features) != len(settings.scaling):
        raise ValueError(
            f"{path} has {len(features)} values a point in {settings.fields},"
            f" but the checkpoint needs {len(settings.scaling)}"
        )
    if not finite_rows(scan.xyz).any():
        raise ValueError(f"{path} has no finite points")
    return scan, features


def raise_on_every_rank(failure: str | None) -> None:
    """Otherwise a rank that failed would go on to the next file, while the rest waited for its labels."""
    failures = [failure] * RANKS
    if RANKS > 1:
        distributed.all_gather_object(failures, failure)
    if any(failures):
        raise ValueError(next(filter(None, failures)))


def label_file(
    model: VoxelNetwork | PointNetwork,
    settings: Settings,
    source: Path,
    target: Path,
    options: argparse.Namespace,
) -> None:
    ids, failure = class_ids(settings.classes), None
    try:
        scan, features = read(source, settings, options.columns)
        field = choose_field(scan, options.field, settings.label_field)
        if RANK == 0:
            check_can_write(target, scan, field, ids)
        title, share = source.name if RANK == 0 else None, slice(RANK, None, RANKS)
        labels = predict(model, settings, scan.xyz, features, title, options.tile_size, share)
    except USER_ERRORS as error:
        failure = str(error) if str(source) in str(error) else f"{source}: {error}"
    raise_on_every_rank(failure)
    if RANKS > 1:
        distributed.reduce(labels, 0, distributed.ReduceOp.MAX)  # UNLABELLED is below every class
    if RANK > 0:
        return
    if options.picture:  # first, since a scan counts as done once it is written
        import report

        picture = target.with_name(f"{target.name}.png")
        report.draw(scan.xyz, {target.name: labels}, settings.classes, picture)
    pk.io.write_points(target, scan.xyz, with_classes(scan, field, labels, ids), like=scan, parallel=True)
    print(f"Wrote {target}")


def main() -> int:
    options = parse_options()
    if options.tile_size is not None and not 0 < options.tile_size < math.inf:
        raise ValueError(f"--tile-size must be finite and above 0, got {options.tile_size:g}")
    if options.picture:
        import report  # noqa: F401 (matplotlib is slow to import, but its lack must show before the work)
    settings, state = load_checkpoint(options.checkpoint)
    settings.points = options.points or settings.points
    model = settings.network()
    model.load_state_dict(state["model"])
    if options.tile_size and isinstance(model, PointNetwork) and RANK == 0:
        print("--tile-size has no effect on PointNet++, whose tiles follow from its patches")
    if options.device == "cuda":
        if torch.cuda.device_count() <= LOCAL_RANK:
            raise ValueError(
                f"torch finds {torch.cuda.device_count()} GPUs, and each process needs one; see --device"
            )
        torch.cuda.set_device(LOCAL_RANK)
    model.to(options.device).eval()

    pairs, failed = files_to_label(options.source, options.target, options.pattern), False
    if RANKS > 1:
        distributed.init_process_group("gloo")  # the labels are on the CPU
    for source, target in pairs:
        try:
            label_file(model, settings, source, target, options)
        except USER_ERRORS as error:  # one bad file does not hold up a folder
            failed = True
            if RANK == 0:
                print(f"error: {error}", file=sys.stderr)
    if RANKS > 1:
        distributed.barrier()  # torchrun would end a rank that is still writing if another failed
        distributed.destroy_process_group()
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. Only finished files were written.", file=sys.stderr)
        sys.exit(130)
