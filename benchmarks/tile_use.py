"""Counts how much of the CUDA convolution's tensor-core work is useful, from the plans of real maps.

Run `python -m benchmarks.tile_use [FOLDER]`. Without a GPU the plans come from the emulator.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from .scenes import Scenes
from .sparse_jobs import submanifold_map

TILE_ROWS, TAPS = (64, 128), 27  # as in cuda/conv.cu; cuda/sparse/plan.cuh gives the plan's layout


def _useful_share(present: Tensor, rows: int) -> float:
    """Each tile multiplies all its rows at every tap that any of them has."""
    tiles = torch.nn.functional.pad(present, (0, 0, 0, -len(present) % rows)).view(-1, rows, TAPS)
    return float(present.sum() / (tiles.any(1).sum() * rows))


def main() -> None:
    sys.path.append(str(Path(__file__).parents[1] / "test"))
    from emulator import emulated

    on_gpu = torch.cuda.is_available()
    scenes = Scenes(Path(sys.argv[1]) if sys.argv[1:] else None, torch.device("cuda" if on_gpu else "cpu"))
    columns = ["Voxels", "Pairs per voxel", "No skipping", "By coordinate", "By plan", "By plan, tall"]
    print(scenes.describe(), f"\n\n| Scene | {' | '.join(columns)} |\n|---{'|---:' * len(columns)}|")
    for scene, coords in scenes.voxels.items():
        with nullcontext() if on_gpu else emulated():
            pairs = submanifold_map(coords)
        assert pairs.plan is not None
        present = torch.zeros(len(coords), TAPS, dtype=torch.bool, device=coords.device)
        taps = torch.repeat_interleave(pairs.tap_starts.diff())
        present[pairs.target_rows[pairs.targets[: len(taps)]], taps] = True
        in_plan_order = present[pairs.plan[: len(coords)]]
        shares = [float(present.float().mean()), _useful_share(present, TILE_ROWS[0])]
        shares += [_useful_share(in_plan_order, rows) for rows in TILE_ROWS]
        cells = [scene, f"{len(coords):,}", f"{TAPS * shares[0]:.1f}", *(f"{share:.0%}" for share in shares)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
