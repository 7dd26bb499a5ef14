"""Turns the stages' outcomes, and the records that the benchmarks append to times.jsonl, into Markdown."""

from collections.abc import Iterable
from typing import Any

from .runner import Outcome

OURS = "points-kernels"
MAX_LISTED_LINES = 2000  # more than there are tests, so that every failing one is named
REHEARSAL = "REHEARSAL on shrunken scenes: no figure here is a GPU time."

Record = dict[str, Any]


def _number(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"


def _table(columns: list[str], rows: Iterable[list[str]]) -> list[str]:
    """Without padding, to keep it short."""
    lines = [f"|{'|'.join(cells)}|" for cells in rows]
    return ["", f"|{'|'.join(columns)}|", f"|---{'|---:' * (len(columns) - 1)}|", *lines] if lines else []


def _cells(records: list[Record]) -> list[str]:
    """One row's. A ratio is between two times of one record, since those were taken in turn."""
    timed = [record["ms"] for record in records if record.get("ms")]
    profile = next((record["profile"] for record in records if "profile" in record), None)
    split = ["", ""]
    if profile:
        split = [_number(profile["kernel_ms"]), f"{profile['host_ms'] / profile['wall_ms']:.0%}"]
    if not timed:
        return [_number(profile["wall_ms"]) if profile else "failed", *split, "", "", ""]
    untimed = {peer for record in records for peer in record.get("peers", ())}.difference(*timed)
    mark = "*" if untimed else ""
    rivals = [(ms[peer] / ms[OURS], peer, ms[peer], ms[OURS]) for ms in timed for peer in ms if peer != OURS]
    if not rivals:
        return [_number(timed[0][OURS]), *split, "", "", mark]
    ratio, peer, theirs, ours = min(rivals)
    return [_number(ours), *split, peer, _number(theirs), f"{_number(ratio)}x{mark}"]


def times(records: list[Record]) -> str:
    by_row: dict[str, list[Record]] = {}
    threads = {}
    for record in records:
        if "ms_by_threads" in record:
            threads[record["row"]] = record["ms_by_threads"]
        else:
            by_row.setdefault(record["row"], []).append(record)
    lines = [REHEARSAL] if any(record["rehearsal"] for record in records) else []
    columns = ["Job", "Ours, ms", "Kernels, ms", "Host", "Fastest peer", "Peer, ms", "Ratio"]
    lines += _table(columns, ([row, *_cells(own)] for row, own in by_row.items()))
    if by_row:
        lines += [
            "",
            "Host is the share of a call in which the GPU waits. A star means that a peer gave no time.",
            "float32 has torch's defaults, so convolutions use TF32; full float32 does not.",
        ]
    counts = list(next(iter(threads.values()), ()))
    lines += _table(
        ["CPU, ms by threads", *counts], ([row, *map(_number, ms.values())] for row, ms in threads.items())
    )
    return "\n".join(lines)


def summary(facts: dict[str, str], outcomes: dict[str, Outcome], records: list[Record]) -> str:
    lines = ["# GPU report", "", *(f"- {name}: {value}" for name, value in facts.items())]
    lines += ["", "| Stage | Verdict | Seconds |", "|---|---|---:|"]
    lines += [f"| {name} | {each.verdict} | {each.seconds:.0f} |" for name, each in outcomes.items()]
    if records:
        lines += ["", "## Times", "", times(records).strip()]
    if notes := [f"- {record['row']}: {note}" for record in records for note in record.get("notes", ())]:
        lines += ["", *notes]
    for name, outcome in outcomes.items():
        listed = [*dict.fromkeys(outcome.failures), *outcome.results]
        if listed:
            lines += ["", f"## {name}", "", *(f"- {line}" for line in listed[:MAX_LISTED_LINES])]
        if len(listed) > MAX_LISTED_LINES:
            lines.append(f"- and {len(listed) - MAX_LISTED_LINES} more")
    return "\n".join(lines) + "\n"
