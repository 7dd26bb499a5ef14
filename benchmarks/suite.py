"""Every row of the benchmark's two tables, by name."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from points_kernels import _C

from . import (
    box_jobs,
    layer_costs,
    minkowski_jobs,
    model_jobs,
    onnx_jobs,
    point_jobs,
    robustness,
    sparse_jobs,
)
from .comparison import Limits, Outcome, columns, compare
from .harness import Job
from .scenes import Scenes


class Suite:
    def __init__(self, scans: Path | None, device: torch.device, limits: Limits) -> None:
        self._scenes, self._limits = Scenes(scans, device), limits
        jobs = chain(
            *(module.jobs(self._scenes) for module in (model_jobs, sparse_jobs, point_jobs, box_jobs))
        )
        self._beside_peers = {name: partial(self._compare, make) for name, make in jobs}
        self._against_ourselves = {
            name: partial(self._ratio, measure)
            for module in (robustness, layer_costs, minkowski_jobs, onnx_jobs)
            for name, measure in module.ratios(self._scenes, limits.rounds)
        }

    def hardware(self) -> str:
        if self._scenes.device.type == "cuda":
            return torch.cuda.get_device_name()
        return f"{torch.get_num_threads()} threads, {_C.build_info()['cpu_isa']}"

    def title(self) -> str:
        return f"torch {torch.__version__}; {self.hardware()}; {self._scenes.describe()}"

    def tables(self) -> list[tuple[list[str], list[str]]]:
        """Each table's columns, and the names of its rows."""
        return [
            (columns(self._scenes.device), list(self._beside_peers)),
            (["Against ourselves", "Ratio"], list(self._against_ourselves)),
        ]

    def measure(self, name: str) -> Outcome:
        torch.manual_seed(0)
        return (self._beside_peers | self._against_ourselves)[name]()

    def _compare(self, make: Callable[[], Job]) -> Outcome:
        return compare(make(), self._scenes.device, self._limits)

    @staticmethod
    def _ratio(measure: Callable[[], float]) -> Outcome:
        return Outcome([f"{measure():.2f}x"])
