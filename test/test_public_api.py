"""Released names and signatures never change. To list new ones, run this file with Python."""

import inspect
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    f"points_kernels{suffix}"
    for suffix in ("", ".sparse", ".nn", ".boxes", ".models", ".io", ".compat", ".onnx")
]


def signature(function):
    """Without annotations, whose spelling varies with the versions of Python and torch."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"])


def is_ours(value):
    return value.__module__.startswith("points_kernels")


def describe_class(name, cls):
    if hasattr(cls, "_fields"):
        yield f"{name}({', '.join(cls._fields)})"
    elif is_ours(cls.__init__):
        yield f"{name}{signature(cls.__init__)}"
    else:
        parent = next(base for base in cls.__mro__ if not is_ours(base))
        yield f"{name}(the arguments of torch.nn.{parent.__name__})"
    members = {key for base in cls.__mro__ if is_ours(base) for key in vars(base)}
    for key in sorted(members - {"extra_repr"}):
        member = getattr(cls, key)
        if key.endswith(("add__", "sub__", "mul__", "len__")) or not key.startswith("_"):
            if inspect.isfunction(member):
                yield f"{name}.{key}{signature(member)}"
            elif isinstance(member, property):
                yield f"{name}.{key}"


def describe(module):
    for key in sorted(import_module(module).__all__):
        name, value = f"{module}.{key}", getattr(import_module(module), key)
        if inspect.isclass(value):
            yield from describe_class(name, value)
        else:
            yield name if inspect.ismodule(value) else f"{name}{signature(value)}"


def public_api():
    # A submodule that is pinned in full needs no line in its parent's list.
    return [line for module in MODULES for line in describe(module) if line not in MODULES]


def test_names_and_signatures_are_the_pinned_ones():
    assert public_api() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
