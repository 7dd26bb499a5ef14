"""Compare every op on a device with the CPU, forward and backward, in every dtype."""

import argparse
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from ._check_cases import Case, cases, stress_cases
from ._check_results import TOLERANCES, mismatch, results
from ._device import add_device_option, choose_device
from ._errors import UserError

CPU = torch.device("cpu")


class Subject(NamedTuple):
    """What is compared with the CPU."""

    device: torch.device
    multiprocessors: int
    settings: dict[str, Callable[[], AbstractContextManager[Any]]]
    """Each case runs once inside each of these."""


Verdicts = dict[tuple[str, str], bool]  # by dtype and case


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_option(parser)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the cases whose line, dtype included, contains this"
    )
    parser.add_argument(
        "--quick",
        action="store_true",
        help="leave out the long cases and the second stream, as for a sanitizer",
    )


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    if device.type == "cpu":
        print("Comparing the CPU on one thread with the CPU on all of them")
        return compare(Subject(device, 2, {"one thread": _one_thread}), args.only, args.quick)
    gpu = torch.cuda.get_device_properties(device)
    print(f"Comparing {gpu.name} with the CPU")
    subject = Subject(device, gpu.multi_processor_count, {"default stream": nullcontext})
    if not args.quick:
        subject.settings["side stream"] = partial(_busy_side_stream, device)
    return compare(subject, args.only, args.quick)


def compare(subject: Subject, only: str = "", quick: bool = False) -> int:
    """Prints each case, each failure and a line per dtype, and returns the exit status."""
    verdicts, finished = _run_cases(subject, only, quick, {})
    while not finished:
        print("The GPU has stopped for this process, so the rest will run in a new one", flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            verdicts, finished = pool.submit(_run_cases, subject, only, quick, verdicts).result()
    if not verdicts:
        raise UserError(f"no case matches --only {only!r}")
    for dtype in dict.fromkeys(dtype for dtype, _ in verdicts):
        own = [agrees for (other, _), agrees in verdicts.items() if other == dtype]
        print(f"{dtype:<10}{sum(own)} of {len(own)} agree")
    return int(not all(verdicts.values()))


def _run_cases(subject: Subject, only: str, quick: bool, earlier: Verdicts) -> tuple[Verdicts, bool]:
    """Runs those that have no verdict yet, until a fault stops the GPU. Also tells whether it got through."""
    verdicts = dict(earlier)
    for dtype in TOLERANCES:
        torch.manual_seed(0)
        name = str(dtype).removeprefix("torch.")
        chosen = list(cases(dtype, subject.multiprocessors))
        chosen += [] if quick else stress_cases(dtype, subject.multiprocessors)
        for case in chosen:
            line = f"[{name}] {case.name}"
            if (name, case.name) in verdicts or only.lower() not in line.lower():
                continue
            print(line, flush=True)  # first, so that even a crash or a hang is named
            verdicts[name, case.name] = _agrees(subject, case, dtype)
            if not verdicts[name, case.name] and _has_stopped(subject.device):
                return verdicts, False
    return verdicts, True


def _agrees(subject: Subject, case: Case, dtype: torch.dtype) -> bool:
    label = f"{case.name}, {str(dtype).removeprefix('torch.')}"
    setting, agrees = "on the CPU", True
    try:
        expected = results(case, CPU)
        for setting, enter in subject.settings.items():
            with enter():
                difference = mismatch(case, dtype, subject.device, expected)
                _synchronize(subject.device)
            if difference:
                print(f"MISMATCH: {label}, {setting}: {difference}", flush=True)
                agrees = False
    except Exception as error:
        print(
            f"ERROR: {label}, {setting}: {type(error).__name__}: {' '.join(str(error).split())}", flush=True
        )
        return False
    return agrees


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _has_stopped(device: torch.device) -> bool:
    """An illegal access or a device assert fails every later call in its process."""
    try:
        _synchronize(device)
    except RuntimeError:
        return True
    return False


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _busy_side_stream(device: torch.device) -> Iterator[None]:
    """The default stream is kept busy, so a kernel sent there by mistake would finish too late."""
    ballast = torch.zeros(4096, 4096, device=device)
    for _ in range(8):
        ballast = ballast @ ballast
    with torch.cuda.stream(torch.cuda.Stream(device)):
        yield
