"""Writes docs/api.md from the docstrings of the public names. `make api` runs it."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"

# Each public module, with the guide that introduces it.
MODULES = {
    "points_kernels": "[Point ops](points.md)",
    "points_kernels.sparse": "[Sparse convolution](sparse.md)",
    "points_kernels.nn": "[Training](training.md)",
    "points_kernels.models": "[Training](training.md)",
    "points_kernels.boxes": "[Boxes](boxes.md)",
    "points_kernels.io": "[Reading and writing scans](reading-scans.md)",
    "points_kernels.compat": "[Running code written for another library](migration/README.md)",
    "points_kernels.onnx": "[Deployment](deployment.md#onnx)",
}

INTRODUCTION = """\
<!-- Generated from the docstrings by `make api`. Edit those, and not this file. -->

# API reference

This page describes every public name, except those of the [drop-in layers](migration/README.md), which have
pages of their own. Anything else is internal and may change, including `points_kernels.ops` and
`torch.ops.points_kernels`. The examples assume that `torch` and the module's names have been imported.

In shapes, `B` is the number of clouds, `N` and `M` are numbers of points, `C` is the number of channels, and
`D` is the number of coordinates. A *dense* batch stacks clouds of one size, and a *packed* batch puts clouds
of any sizes one after another; [Point ops](points.md#batches-dense-and-packed) shows both.
[Sparse convolution](sparse.md) defines *site*, *tap*, *stride* and *ancestor*.
[Rules for every op](conventions.md) covers what all calls share, such as dtypes and errors.\
"""

_SIGNATURE_WIDTH = 80


class UndescribedError(Exception):
    """A docstring is missing, or its arguments are not those of the signature."""


def _is_ours(value: Any) -> bool:
    return value.__module__.startswith("points_kernels")


def _sections(name: str, docstring: str | None) -> dict[str, str]:
    """The sections of a Google-style docstring by their titles. The opening text has the title ""."""
    if not docstring:
        raise UndescribedError(f"{name} has no docstring")
    opening, *rest = re.split(r"^([A-Z]\w+):\n(?=    )", inspect.cleandoc(docstring), flags=re.MULTILINE)
    bodies = [textwrap.dedent(body).strip() for body in rest[1::2]]
    return {"": opening.strip(), **dict(zip(rest[::2], bodies, strict=True))}


def _entries(section: str) -> dict[str, str]:
    """The text of each `name: text` or `name, name: text`, whose further lines are indented."""
    pairs = (entry.partition(":") for entry in re.split(r"\n(?=\S)", section) if entry)
    return {names: " ".join(text.split()) for names, _, text in pairs}


def _bullets(entries: dict[str, str]) -> str:
    return "\n".join(f"- `{names.replace(', ', '`, `')}`: {text}" for names, text in entries.items())


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Without annotations, whose spelling varies with the versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]


def _signature(name: str, parameters: list[inspect.Parameter]) -> str:
    text = f"{name}{inspect.Signature(parameters)}".replace("'", '"')
    lines = textwrap.wrap(text, _SIGNATURE_WIDTH, subsequent_indent=" " * 4)
    return "\n".join(["```py", *lines, "```"])


def _check_arguments(name: str, parameters: list[inspect.Parameter], entries: dict[str, str]) -> None:
    described = {each.lstrip("*") for names, text in entries.items() if text for each in names.split(", ")}
    taken = {each.name for each in parameters}
    if missing := sorted(taken - described):
        raise UndescribedError(f"the docstring of {name} must describe {', '.join(missing)} under `Args:`")
    if unknown := sorted(described - taken):
        raise UndescribedError(f"the docstring of {name} describes {', '.join(unknown)}, which it lacks")


def _prose(sections: dict[str, str]) -> Iterator[str]:
    for title, body in sections.items():
        if not title:
            yield body
        elif title in ("Args", "Raises"):
            yield "**Arguments**" if title == "Args" else "**Raises**"
            yield _bullets(_entries(body))
        elif title == "Example":
            example = body.removeprefix(">>> import torch\n")
            yield f"```pycon\n{example}\n```"
        else:
            yield f"**{title}:** {body}"


def describe_call(name: str, function: Callable[..., Any], docstring: str | None) -> Iterator[str]:
    sections, parameters = _sections(name, docstring), _parameters(function)
    _check_arguments(name, parameters, _entries(sections.get("Args", "")))
    yield _signature(name, parameters)
    yield from _prose(sections)


def _fields(cls: Any) -> dict[str, str]:
    """A named tuple's fields, each with the string below it, which Python itself does not keep."""
    [definition] = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    texts = {
        ast.unparse(field.target): " ".join(ast.literal_eval(below.value).split())
        for field, below in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    if missing := [field for field in cls._fields if field not in texts]:
        raise UndescribedError(f"{cls.__name__} needs a docstring below {', '.join(missing)}")
    return texts


def _members(name: str, cls: type) -> Iterator[str]:
    names = {key for base in cls.__mro__ if _is_ours(base) for key in vars(base)} - {"extra_repr"}
    members = {key: getattr(cls, key) for key in sorted(names) if not key.startswith("_")}
    properties = {
        key: " ".join(_sections(f"{name}.{key}", member.__doc__)[""].split())
        for key, member in members.items()
        if isinstance(member, property)
    }
    if properties:
        yield "**Properties**"
        yield _bullets(properties)
    for key, member in members.items():
        if not inspect.isfunction(member):
            continue
        if key == "forward" and not member.__doc__ and len(_parameters(member)) == 1:
            continue  # the class says what its one input is
        yield f"#### {name}.{key}"
        yield from describe_call(f"{name}.{key}", member, member.__doc__)


def _describe_class(name: str, cls: Any) -> Iterator[str]:
    if hasattr(cls, "_fields"):
        yield _signature(name, _parameters(cls))
        yield from _prose(_sections(name, cls.__doc__))
        yield "**Fields**"
        yield _bullets(_fields(cls))
    elif _is_ours(cls.__init__):
        yield from describe_call(name, cls.__init__, cls.__doc__)
    else:
        parent = next(base for base in cls.__mro__ if not _is_ours(base))
        yield f"```py\n{name}(...)  # with the arguments of torch.nn.{parent.__name__}\n```"
        yield from _prose(_sections(name, cls.__doc__))
    yield from _members(name, cls)


def _describe_module(path: str) -> Iterator[str]:
    module = import_module(path)
    yield f"## {path}"
    yield _sections(path, module.__doc__)[""]
    yield f"The guide is {MODULES[path]}."
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.isclass(value):
            yield f"### {name}"
            yield from _describe_class(name, value)
        elif not inspect.ismodule(value):  # a module has a section here, or is a drop-in layer with a page
            yield f"### {name}"
            yield from describe_call(name, value, value.__doc__)


def reference() -> str:
    """The text of the page."""
    return (
        "\n\n".join([INTRODUCTION, *(block for path in MODULES for block in _describe_module(path))]) + "\n"
    )


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
