"""Runs the demo and the tests of `make test` on the points-kernels that is installed for this Python.

Usage: python test/installed.py [pytest's arguments, which must name some tests if there are any]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]


def main(folder):
    subprocess.run(
        [sys.executable, "-m", "points_kernels", "demo", "--out", "demo.png"], cwd=folder, check=True
    )

    # With -P and this path the checkout's own package is out of reach. Some tests need the benchmarks too.
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")
    pytest = [sys.executable, "-P", "-m", "pytest", "-q", "-o", f"pythonpath=test '{folder.as_posix()}'"]
    environment = os.environ | {
        "PYTEST_ADDOPTS": f"-m 'not full and not slow' {os.environ.get('PYTEST_ADDOPTS', '')}",
        "OMP_WAIT_POLICY": "passive",
        "PYTHONUTF8": "1",  # some tests read the manual
    }
    arguments = sys.argv[1:] or ["-n", "2", "--dist", "worksteal", "test"]
    return subprocess.run([*pytest, *arguments], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
