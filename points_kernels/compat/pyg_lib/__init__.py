"""The point ops of pyg-lib, which PyG 2.8 calls in place of torch_cluster's."""

from . import _dispatcher, ops, sampler

__version__ = "0.6.0"

__all__ = ["ops", "sampler"]

_dispatcher.register()
