"""Python runs this as it starts, in every process below `python -m points_kernels run`.

It imports only what Python has loaded by then, so a process that uses neither torch nor a layer pays for
neither. For the same reason its annotations are strings.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ANSWERS = "POINTS_KERNELS_RUN_MODULES"  # holds name=JSON;name=JSON;... with the fields of an `Answer`
ON_CPU = "POINTS_KERNELS_RUN_ON_CPU"
FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(FOLDER))


def _load_by_path(*path: str) -> "ModuleType":
    """Importing the package would load torch, and do so while Python's global import lock is held."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location(path[-1].removesuffix(".py"), os.path.join(_PACKAGE, *path))
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_torch_for_the_cpu(torch: "ModuleType", execute: "Callable[[ModuleType], None]") -> None:
    execute(torch)
    module = sys.modules["_cuda_as_cpu"] = _load_by_path("cli", "_cuda_as_cpu.py")  # pickle looks there
    module.apply()


class _DormantFinder:
    """Gives its place to the layers' finder, when torch or the first of their names is imported."""

    def __init__(self) -> None:
        self._entries = [entry.split("=") for entry in os.environ.get(ANSWERS, "").split(";") if entry]
        self._on_cpu = ON_CPU in os.environ
        self._roots = {"torch", "torch_geometric", *(name.partition(".")[0] for name, _ in self._entries)}

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        return self._wake().find_spec(name, path, target) if name.partition(".")[0] in self._roots else None

    def find_distributions(self, *context: "Any") -> "Iterable[Any]":
        return self._wake().find_distributions(*context)

    def _wake(self) -> "Any":
        import json

        finder = _load_by_path("compat", "_finder.py")
        sys.meta_path[:] = [finder.FINDER if entry is self else entry for entry in sys.meta_path]
        for original, fields in self._entries:
            finder.FINDER.add({original: finder.Answer(*json.loads(fields))})
        if self._on_cpu:
            finder.FINDER.hooks["torch"] = _import_torch_for_the_cpu
        return finder.FINDER


def _run_the_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # the import that is under way expects an entry


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _DormantFinder())
    _run_the_shadowed_sitecustomize()
