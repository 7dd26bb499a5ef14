"""A repository with uncompiled extensions, whose loader's workers call them, under `run` with no list."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import points_kernels as pk

TRAIN = """
import numpy as np, torch
from torch.utils.cpp_extension import load
from torch.utils.data import DataLoader

def batch(_):
    import cpp_wrappers.cpp_neighbors.radius_neighbors as neighbors
    import cpp_wrappers.cpp_subsampling.grid_subsampling as subsampling
    import pointgroup_ops

    points = subsampling.subsample(np.arange(120_000, dtype=np.float32).reshape(-1, 3), sampleDl=6)
    table = neighbors.batch_query(points, points, [len(points)], [len(points)], radius=11)
    cells, _, _ = pointgroup_ops.voxelization_idx(torch.arange(8).repeat(2).view(4, 4), 5)
    backend = load(name="_pvcnn_backend", sources=["absent.cu"])
    picks = backend.furthest_point_sampling(torch.from_numpy(points).T[None], 2)
    return table.shape, len(cells), picks.tolist()

if __name__ == "__main__":
    import chamfer, emd, knn_cuda, pointops_cuda

    for method in ("spawn", "fork", "fork"):
        loader = DataLoader([0], collate_fn=batch, num_workers=1, multiprocessing_context=method)
        assert [*loader] == [batch(0)] == [((20_000, 3), 2, [[0, 19_999]])]
"""


@pytest.mark.full
def test_in_forked_and_spawned_workers(tmp_path):
    sources = tmp_path / "cpp_wrappers" / "cpp_subsampling" / "grid_subsampling"
    sources.mkdir(parents=True)
    (sources / "grid_subsampling.cpp").touch()
    (tmp_path / "cpp_wrappers" / "cpp_neighbors").mkdir()
    for folder in ("cpp_neighbors", "cpp_subsampling"):
        (tmp_path / "cpp_wrappers" / folder / "setup.py").touch()
    (tmp_path / "train.py").write_text(TRAIN)
    environment = {**os.environ, "PYTHONPATH": str(Path(pk.__file__).parents[1]), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "points_kernels", "run", "--", sys.executable, "train.py"]
    result = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
