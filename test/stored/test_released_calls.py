"""Every call that a release made public, in the compatibility layers too, still takes what it took."""

import json
import subprocess
import sys
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import points_kernels
from stored.signatures import parameters

RELEASES = {path.name: json.loads(path.read_text()) for path in Path(__file__).parent.glob("*.v1.json")}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")


def accepts_old_calls(old, new):
    def positional(listed):
        return [(name, kind) for name, kind, _ in listed if kind in POSITIONAL]

    old_defaults, new_defaults = ({name: default for name, _, default in listed} for listed in (old, new))
    kept = all(
        name in new_defaults and default in (None, new_defaults[name])
        for name, default in old_defaults.items()
    )
    added = [(kind, default) for name, kind, default in new if name not in old_defaults]
    optional = all(default is not None or kind.startswith("VAR") for kind, default in added)
    return kept and optional and positional(new)[: len(positional(old))] == positional(old)


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a=0, b=1: 0, True),
        (lambda a, b=2: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, c=0, b=1: 0, False),
        (lambda a, b=1, *, c: 0, False),
        (lambda a: 0, False),
    ],
)
def test_what_counts_as_a_break(new, accepted):
    assert accepts_old_calls(parameters(lambda a, b=1: 0), parameters(new)) == accepted


@pytest.mark.parametrize("release", RELEASES)
def test_signatures(release):
    broken = []
    for entry, old in RELEASES[release]["names"].items():
        path, name = entry.split(":")
        value = attrgetter(name)(import_module(path))
        if old is not None and not accepts_old_calls(old, parameters(value)):
            broken.append(entry)
    assert broken == []


@pytest.mark.parametrize("release", RELEASES)
def test_aliased_modules(release):
    for alias, path in RELEASES[release]["aliases"].items():
        assert import_module(alias) is import_module(path)


def test_layers_are_attributes_of_compat():
    layers = "spconv", "torch_points_kernels", "torchsparse", "torchsparse_legacy"
    script = "; ".join(
        ["import points_kernels.compat", *(f"points_kernels.compat.{name}" for name in layers)]
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(points_kernels.__file__).parents[1])
