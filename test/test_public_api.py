"""docs/api.md states what is public, so it must match the docstrings, and describe every argument."""

import runpy
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest

import points_kernels as pk
from points_kernels.compat._registry import LAYERS
from support.native_build import ROOT

generator = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "api_reference.py")))


def test_the_reference_is_current():
    page = generator.PAGE.read_text(encoding="utf-8")
    assert page.splitlines() == generator.reference().splitlines(), "docs/api.md is stale; run `make api`"


def test_every_public_module_has_a_section_or_is_a_drop_in_layer():
    described = {*generator.MODULES, *(layer.package for layer in LAYERS.values())}
    for module in map(import_module, generator.MODULES):
        values = [getattr(module, name) for name in module.__all__]
        assert {value.__name__ for value in values if isinstance(value, ModuleType)} <= described


def test_an_entry_has_the_signature_and_each_section():
    docstring = """Adds.

    Args:
        a, b: The terms, of which
            there are two.
        rest: More: any number.

    Returns:
        Their sum.

    Example:
        >>> add(1)
        3
    """
    assert list(generator.describe_call("add", lambda a, b="2", *rest: 0, docstring)) == [
        '```py\nadd(a, b="2", *rest)\n```',
        "Adds.",
        "**Arguments**",
        "- `a`, `b`: The terms, of which there are two.\n- `rest`: More: any number.",
        "**Returns:** Their sum.",
        "```pycon\n>>> add(1)\n3\n```",
    ]


@pytest.mark.parametrize(
    ("docstring", "message"),
    [
        (None, "add has no docstring"),
        ("Adds `a` and `b`.", "must describe a, b under `Args:`"),
        ("Adds.\n\nArgs:\n    a: One.", "must describe b under"),
        ("Adds.\n\nArgs:\n    a: One.\n    b:", "must describe b under"),
        ("Adds.\n\nArgs:\n    a, b, c: The terms.", "describes c, which it lacks"),
    ],
)
def test_an_undescribed_argument_is_refused(docstring, message):
    with pytest.raises(generator.UndescribedError, match=message):
        list(generator.describe_call("add", lambda a, b: 0, docstring))


def test_layers_are_attributes_of_compat():
    lines = ["import points_kernels.compat", *(f"points_kernels.compat.{name}" for name in LAYERS)]
    subprocess.run([sys.executable, "-c", "; ".join(lines)], check=True, cwd=Path(pk.__file__).parents[1])
