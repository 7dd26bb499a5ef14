"""The naming rules that all formats share. Tidying a name never loses a column."""

from collections import Counter
from collections.abc import Sequence

AXES = ("x", "y", "z")
LEFT_OUT = "_"  # padding in PCD, and a column to pass over in `columns=`


def ask_for_columns(doubt: str, purpose: str = "") -> ValueError:
    return ValueError(f"{doubt}; {purpose and f'{purpose}, '}name every column with columns=")


def find_axes(names: Sequence[str]) -> list[int]:
    """Where x, y and z are. Three names in one case go before a mixture."""
    lowered = [name.lower() for name in names]
    for spellings, axes in ((names, "xyz"), (names, "XYZ"), (lowered, "xyz")):
        if not set(axes) <= set(spellings):
            continue
        for axis in axes:
            if spellings.count(axis) > 1:
                raise ValueError(f"more than one column is named {axis!r}")
        return [spellings.index(axis) for axis in axes]
    raise ValueError(f"expected numeric columns x, y and z, found {', '.join(names)[:200] or 'none'}")


def has_axes(names: Sequence[str]) -> bool:
    return set(AXES) <= {name.lower() for name in names}


def tidy_where_distinct(names: Sequence[str], tidied: Sequence[str]) -> list[str]:
    """Each tidied name, or the original where two different ones would become the same."""
    sources = Counter(tidy for _, tidy in set(zip(names, tidied, strict=True)))
    return [tidy if sources[tidy] == 1 else name for name, tidy in zip(names, tidied, strict=True)]


def number_repeats(names: Sequence[str]) -> list[str]:
    """A second ``range`` becomes ``range_2``, or the next number that is free."""
    taken, seen = set(names), Counter[str]()
    numbered = []
    for name in names:
        seen[name] += 1
        if seen[name] == 1:
            numbered.append(name)
            continue
        while f"{name}_{seen[name]}" in taken:
            seen[name] += 1
        numbered.append(f"{name}_{seen[name]}")
    return numbered


def field_names(names: Sequence[str]) -> list[str]:
    """What a `Scan` calls the columns that a file gives these names."""
    return number_repeats(tidy_where_distinct(names, [name.lower() for name in names]))


def choose_fields(present: Sequence[str], wanted: Sequence[str] | None) -> Sequence[str]:
    if wanted is None:
        return present
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(
            f"it has no field {missing[0]!r}; its fields are {', '.join(present)[:500] or 'none'}"
        )
    return wanted
