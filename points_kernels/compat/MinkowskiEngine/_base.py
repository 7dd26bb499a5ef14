"""The base classes of layers and networks."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn


class MinkowskiModuleBase(nn.Module):
    pass


class MinkowskiNetwork(nn.Module, ABC):
    """A module that stores its number of spatial axes."""

    def __init__(self, D: int) -> None:
        super().__init__()
        self.D = D

    @abstractmethod
    def forward(self, x: Any) -> Any: ...
