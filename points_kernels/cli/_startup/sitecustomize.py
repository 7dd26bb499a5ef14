"""Python runs this as it starts, in every process below `python -m points_kernels run`.

It imports only what Python has loaded by then, so a process that uses no layer pays for none. For the same
reason its annotations are strings.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

VARIABLE = "POINTS_KERNELS_RUN_MODULES"  # holds original=ours,original=ours,...
FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(FOLDER))


class _DormantFinder:
    """Gives its place to the layers' finder, when the first of their names is imported."""

    def __init__(self, modules: "dict[str, str]") -> None:
        self._modules = modules
        self._roots = {name.partition(".")[0] for name in modules}

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name.partition(".")[0] not in self._roots:
            return None
        from importlib.util import find_spec, module_from_spec, spec_from_file_location

        if find_spec("points_kernels") is None:  # `run` was started in a source folder
            sys.path.append(os.path.dirname(_PACKAGE))
        # By path, since importing the package would load torch while Python's global import lock is held.
        spec = spec_from_file_location("_finder", os.path.join(_PACKAGE, "compat", "_finder.py"))
        assert spec is not None and spec.loader is not None
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.meta_path[sys.meta_path.index(self)] = module.FINDER
        module.FINDER.add(self._modules)
        return module.FINDER.find_spec(name, path, target)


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
    _pairs = [pair.partition("=") for pair in os.environ.get(VARIABLE, "").split(",") if pair]
    sys.meta_path.insert(0, _DormantFinder({original: ours for original, _, ours in _pairs}))
    _run_the_shadowed_sitecustomize()
