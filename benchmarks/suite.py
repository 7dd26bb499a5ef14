"""Every row of the benchmark's two tables, by name, and what one process can do with them."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from points_kernels import _C

from . import (
    box_jobs,
    graph_jobs,
    layer_costs,
    minkowski_jobs,
    model_jobs,
    onnx_jobs,
    point_jobs,
    robustness,
    shape_jobs,
    sparse_jobs,
)
from .harness import OURS, Job, Run, installed, one_line, peak_bytes, synchronize, take_turn
from .scenes import Scenes

# Networks come first, in case time runs out. Graphs come last, since a failed capture may spoil its process.
JOB_MODULES = (model_jobs, sparse_jobs, point_jobs, box_jobs, shape_jobs, graph_jobs)
RATIO_MODULES = (model_jobs, robustness, shape_jobs, layer_costs, minkowski_jobs, onnx_jobs)


def _allow_tf32(convolutions: bool = True, products: bool = False) -> None:
    """The defaults are torch's."""
    torch.backends.cudnn.allow_tf32 = convolutions
    torch.backends.cuda.matmul.allow_tf32 = products


class Suite:
    """It holds one row's job at a time. Any call builds what it lacks, so a new process can take over."""

    def __init__(self, load_scenes: Callable[[], Scenes], rounds: int = 1) -> None:
        self._scenes = scenes = load_scenes()
        self._makers = dict(job for module in JOB_MODULES for job in module.jobs(scenes))
        modules = () if scenes.rehearsal else RATIO_MODULES
        self._ratios = dict(ratio for module in modules for ratio in module.ratios(scenes, rounds))
        self._row: str | None = None
        self._job: Job | None = None
        self._runs: dict[str, Run] = {}
        self._expected: Any = None

    def hardware(self) -> str:
        if self._scenes.device.type == "cuda":
            return torch.cuda.get_device_name()
        return f"{torch.get_num_threads()} threads, {_C.build_info()['cpu_isa']}"

    def title(self) -> str:
        return f"torch {torch.__version__}; {self.hardware()}; {self._scenes.describe()}"

    def rows(self) -> tuple[list[str], list[str]]:
        """The jobs, and the ratios against ourselves."""
        return list(self._makers), list(self._ratios)

    def peers(self, row: str) -> dict[str, str]:
        """The package of each peer that is installed, and suits the device."""
        return {
            name: peer.package
            for name, peer in self._job_of(row).peers.items()
            if peer.only_on in (None, self._scenes.rows_for) and installed(peer.package)
        }

    def ready(self, row: str, contender: str = OURS) -> Run:
        """The contender's run, with torch's switches set for it."""
        job, peer = self._job_of(row), self._job_of(row).peers.get(contender)
        _allow_tf32(job.tf32, products=job.tf32 and peer is not None and peer.convolves_by_products)
        if contender not in self._runs:
            self._runs[contender] = peer.prepare(import_module(peer.package)) if peer else job.ours
        return self._runs[contender]

    def run_ours(self, row: str) -> None:
        """Once, which warms it up and gives what a peer must agree with."""
        run = self.ready(row)
        if self._expected is None:
            self._expected = run()
            synchronize(self._scenes.device)

    def try_peer(self, row: str, peer: str) -> str | None:
        """How its result differs from that of `run_ours`, if it does."""
        job, result = self._job_of(row), self.ready(row, peer)()
        synchronize(self._scenes.device)
        try:
            if job.peers[peer].checked:
                job.agree(self._expected, result)
        except AssertionError as error:
            return one_line(error)
        return None

    def turn(self, row: str, contender: str = OURS) -> float:
        return take_turn(self.ready(row, contender), self._scenes.device)

    def gpu_peak(self, row: str, contender: str) -> int | None:
        device = self._scenes.device
        return peak_bytes(self.ready(row, contender), device) if device.type == "cuda" else None

    def ratio(self, row: str) -> float:
        torch.manual_seed(0)
        _allow_tf32()
        return self._ratios[row]()

    def free_memory(self) -> None:
        self._row, self._job, self._runs, self._expected = None, None, {}, None
        torch.cuda.empty_cache()

    def _job_of(self, row: str) -> Job:
        if self._job is None or row != self._row:
            self.free_memory()
            torch.manual_seed(0)
            self._row, self._job = row, self._makers[row]()
        return self._job
