"""Trains a sparse U-Net or PointNet++ to label points, then scores it on held-out scans.

    python examples/segmentation.py --model sparse_unet --amp
    python examples/segmentation.py --train a.las classification --test b.las classification --ignore 0
    torchrun --standalone --nproc-per-node 2 examples/segmentation.py --model pointnet2

Without --train and --test it uses generated street scenes. label.py applies the checkpoint to new scans.
Both need matplotlib and tqdm.
"""

import argparse
import json
import math
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import report
import torch
from checkpoints import DEFAULT_POINTS, Settings, load_checkpoint
from networks import PointNetwork, VoxelNetwork
from options import LOCAL_RANK, RANK, RANKS, USER_ERRORS, add_shared_options, positive
from patches import Patches, TiledScan, packed
from prediction import predict
from scans import UNLABELLED, Scan, class_ids, from_files, generated, is_label_file, scaling_of
from torch import distributed, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import points_kernels as pk

SAVE_EVERY = 50  # steps
POINT_FORMATS = ["ply", "pcd", "las", "laz", "npy", "csv"]
GENERATED_SCENES = 5  # the last is held out


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    scan: dict[str, Any] = {"nargs": 2, "action": "append", "default": [], "metavar": ("SCAN", "LABELS")}
    add("--model", choices=["sparse_unet", "pointnet2"], default="sparse_unet")
    add("--train", **scan, help="a scan, z up, and its labels: a field, .npy or .label file; repeatable")
    add("--test", **scan, help="likewise, a scan to hold out")
    add("--ignore", type=int, nargs="+", default=[], metavar="ID", help="labels that mean unlabelled")
    add("--fields", nargs="+", default=[], metavar="NAME", help="fields to use as features, beside height")
    add("--spacing", type=float, default=0.1, help="scans are thinned to this (default: %(default)s)")
    add("--points", type=positive, default=DEFAULT_POINTS, help="points per patch (default: %(default)s)")
    add("--vary-size", type=float, default=0, metavar="SHARE", help="training patches differ by up to this")
    add("--batch-size", type=positive, default=4, help="patches per process (default: %(default)s)")
    add("--steps", type=positive, default=300, help="the length of the run (default: %(default)s)")
    add("--stop-after", type=positive, metavar="STEP", help="stop early, to resume later")
    add("--learning-rate", type=float, default=0.01, help="its peak (default: %(default)s)")
    add("--amp", action="store_true", help="train and score under bfloat16 autocast")
    add("--workers", type=int, default=0, help="data loader processes (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--out", type=Path, help="the folder for results (default: runs/MODEL)")
    add("--save-as", choices=POINT_FORMATS, help="also save each held-out scan's predictions, for a viewer")
    add("--resume", action="store_true", help="continue from the checkpoint in that folder")
    add_shared_options(parser)
    options = parser.parse_args()
    options.out = options.out or Path("runs", options.model)
    options.checkpoint = options.out / "checkpoint.pt"
    if bool(options.train) != bool(options.test):
        parser.error("give both --train and --test, or neither")
    if not options.train and (options.fields or options.ignore or options.columns):
        parser.error("--fields, --columns and --ignore are for your own scans; give --train and --test")
    if not options.spacing > 0:
        parser.error(f"--spacing must be above 0, got {options.spacing}")
    if not 0 <= options.vary_size < 1:
        parser.error(f"--vary-size must be at least 0 and below 1, got {options.vary_size}")
    if options.resume and not options.checkpoint.exists():
        parser.error(f"there is no {options.checkpoint} to resume from")
    if not options.resume and options.checkpoint.exists():
        parser.error(f"{options.checkpoint} exists; pass --resume, or another --out")
    return options


def load_scans(options: argparse.Namespace) -> tuple[list[Scan], list[Scan], list[str]]:
    """The training scans, the held-out ones, and the names of their classes."""
    if not options.train:
        scans, classes = generated(GENERATED_SCENES)
        return scans[:-1], scans[-1:], classes
    try:
        scans, classes = from_files(
            options.train + options.test, options.fields, options.ignore, options.columns
        )
    except USER_ERRORS as error:
        raise SystemExit(f"error: {error}") from error
    return scans[: len(options.train)], scans[len(options.train) :], classes


def check_can_save(suffix: str) -> None:
    """A missing package is found now, and not after the training."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            pk.io.write_points(Path(folder, f"prediction.{suffix}"), torch.zeros(1, 3))
        except ImportError as error:
            raise SystemExit(f"error: {error}") from error


def choose_settings(scans: list[Scan], classes: list[str], options: argparse.Namespace) -> Settings:
    source = options.train[0][1] if options.train else None
    label_field = source if source and not is_label_file(source) else None
    return Settings(
        options.model,
        classes,
        options.fields,
        options.spacing,
        scaling_of(scans),
        options.points,
        label_field,
    )


def resume(settings: Settings, path: Path) -> dict[str, Any]:
    """The checkpoint's state. Its scaling stays too, since the weights were learnt with that."""
    try:
        stored, state = load_checkpoint(path)
    except USER_ERRORS as error:
        raise SystemExit(f"error: {error}") from error
    # What must not change for a checkpoint to mean the same thing.
    before, now = (
        {name: getattr(each, name) for name in ("classes", "model", "fields", "spacing")}
        for each in (stored, settings)
    )
    if before != now:
        raise SystemExit(f"error: the checkpoint was made with {before}, not {now}")
    settings.scaling = stored.scaling
    return state


def train(model: nn.Module, scans: list[Scan], settings: Settings, options: argparse.Namespace) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), options.learning_rate)
    done, last = 0, min(options.steps, options.stop_after or options.steps)
    if options.resume:
        state = resume(settings, options.checkpoint)
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        done = state["step"]

    per_step = options.batch_size * RANKS
    indices = range(done * per_step + RANK, last * per_step, RANKS)
    tiled = [TiledScan(scan, settings.spacing, settings.scaling, settings.points) for scan in scans]
    dataset = Patches(tiled, options.points, options.vary_size, options.seed)
    loader = DataLoader(
        dataset, options.batch_size, sampler=indices, num_workers=options.workers, collate_fn=packed
    )
    parallel = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    progress = tqdm(loader, options.model, options.steps, initial=done, unit="step", disable=RANK > 0)
    for step, (patches, batch) in enumerate(progress, done + 1):
        warm_up, decay = min(1, 10 * step / options.steps), math.cos(math.pi / 2 * (step - 1) / options.steps)
        optimiser.param_groups[0]["lr"] = options.learning_rate * warm_up * decay**2
        xyz, features, labels, batch = (tensor.to(options.device) for tensor in (*patches, batch))
        with torch.autocast(options.device, torch.bfloat16, enabled=options.amp):
            logits = parallel(xyz, features, batch).float()
        loss = nn.functional.cross_entropy(logits, labels, ignore_index=UNLABELLED)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if RANK == 0 and (step % SAVE_EVERY == 0 or step == last):
            state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
            # An interrupted save must not spoil the last.
            partial = options.checkpoint.with_suffix(".partial")
            torch.save(state | {"step": step, "settings": asdict(settings)}, partial)
            partial.replace(options.checkpoint)


def evaluate(
    model: VoxelNetwork | PointNetwork, scans: list[Scan], settings: Settings, options: argparse.Namespace
) -> dict[str, dict[str, float]]:
    names = settings.classes
    with torch.autocast(options.device, torch.bfloat16, enabled=options.amp):
        predictions = [predict(model.eval(), settings, scan.xyz, scan.columns, "scoring") for scan in scans]
    panels = {"Prediction": predictions[0], "Truth (black is unlabelled)": scans[0].labels}
    report.draw(scans[0].xyz, panels, names, options.out / "prediction.png")
    if options.save_as:
        for number, (scan, predicted) in enumerate(zip(scans, predictions, strict=True), 1):
            path = options.out / f"prediction_{number}.{options.save_as}"
            report.save(scan, predicted, class_ids(names), path)
            print(f"Wrote {path}")
    truth = torch.cat([scan.labels for scan in scans])
    majority = truth[truth != UNLABELLED].bincount().argmax().expand_as(truth)
    return {
        options.model: report.scores(torch.cat(predictions), truth, names),
        "majority class": report.scores(majority, truth, names),
    }


def main() -> None:
    options = parse_options()
    if options.save_as:
        check_can_save(options.save_as)
    training, held_out, classes = load_scans(options)
    settings = choose_settings(training, classes, options)
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    model = settings.network()
    if options.device == "cuda":
        torch.cuda.set_device(LOCAL_RANK)
    if RANKS > 1:
        distributed.init_process_group("nccl" if options.device == "cuda" else "gloo")
        pk.nn.convert_sync_batchnorm(model)
    train(model.to(options.device), training, settings, options)
    if RANKS > 1:
        distributed.destroy_process_group()
    if RANK == 0:
        results = evaluate(model, held_out, settings, options)
        (options.out / "scores.json").write_text(json.dumps(results, indent=2) + "\n")
        report.print_table(results)
        print(f"The checkpoint, scores.json and prediction.png are in {options.out}")


if __name__ == "__main__":
    main()
