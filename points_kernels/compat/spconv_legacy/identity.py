"""The original keeps this class in a module of its own."""

from .modules import Identity

__all__ = ["Identity"]
