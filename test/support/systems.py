"""A pytest plugin that, on Windows and macOS, skips each test which reaches for something of Linux's.

Most need no mark, since the error names what they lack. An error that passes through the package is never
excused. A test that needs Linux less plainly, as through a shell command, is marked `linux`.
"""

import os
import re
import socket
import sys
import traceback
from pathlib import Path

import pytest

import points_kernels

ON_LINUX = sys.platform == "linux"
# Keeps ranks on the loopback interface. gloo knows that by another name on Windows, and finds its own there.
GLOO_SETTINGS = {} if sys.platform == "win32" else {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
PACKAGE = Path(points_kernels.__file__).parent

LACKS = re.compile(
    r"No module named '(fcntl|resource)'"
    r"|module '(os|signal)' has no attribute"
    r"|cannot find context for 'fork"
    r"|multiprocessing_context option .* got .*'fork'"
    r"|(No such file or directory|cannot find the path specified): '[/\\]+proc\b"
)


def what_it_lacks(error):
    """The error's text, if it only says that this system is not Linux."""
    error = error.__cause__ if isinstance(error, pytest.Collector.CollectError) else error
    if error is None or not LACKS.search(str(error)):
        return None
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    return None if any(file.is_relative_to(PACKAGE) for file in files) else str(error)


def _excused(report, call):
    if not ON_LINUX and report.failed and call.excinfo and (lacks := what_it_lacks(call.excinfo.value)):
        report.outcome, report.longrepr = "skipped", (os.fspath(report.fspath), 0, f"needs Linux: {lacks}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _excused(report, report.call)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _excused((yield), call)


def pytest_runtest_setup(item):
    if not ON_LINUX and item.get_closest_marker("linux"):
        pytest.skip("needs Linux")
