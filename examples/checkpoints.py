"""What a checkpoint holds beside the weights, and how a network is made from that."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from networks import PointNetwork, VoxelNetwork
from scans import Scaling

DEFAULT_POINTS = 8192


@dataclass
class Settings:
    model: str
    classes: list[str]
    fields: list[str]
    spacing: float
    scaling: Scaling
    points: int = DEFAULT_POINTS
    label_field: str | None = None
    """The field that held the training labels, unless they had files of their own."""

    def network(self) -> VoxelNetwork | PointNetwork:
        sizes = 2 + len(self.scaling), len(self.classes), self.spacing
        return VoxelNetwork(*sizes) if self.model == "sparse_unet" else PointNetwork(*sizes, self.points)


def load_checkpoint(path: Path) -> tuple[Settings, dict[str, Any]]:
    """The settings, and all that was saved: also `model`, `optimiser` and `step`."""
    with path.open("rb") as file:
        try:
            state = torch.load(file, "cpu")
            stored = state["settings"]
            if "scaling" not in stored:  # its network learnt from fields as the files had them
                first = next(iter(state["model"].values()))
                channels = first.shape[-2] if stored["model"] == "sparse_unet" else first.shape[1] - 3
                stored["scaling"] = [(0.0, 1.0)] * (channels - 2)
            return Settings(**stored), state
        except Exception as error:  # torch has no one type for a file that it cannot load
            raise ValueError(f"{path} is damaged, or is not a checkpoint of segmentation.py") from error
