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
LEFT_OUT = {"points_kernels", "points_kernels.egg-info", "build", "dist"}


def copy_checkout(folder):
    """Without the package, which neither a test nor a program that it starts can then import by mistake."""
    for path in ROOT.iterdir():
        if path.name not in LEFT_OUT and (path.name == ".github" or not path.name.startswith(".")):
            (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)


def main(folder):
    copy_checkout(folder)
    subprocess.run(
        [sys.executable, "-m", "points_kernels", "demo", "--out", "demo.png"], cwd=folder, check=True
    )
    environment = os.environ | {
        "PYTEST_ADDOPTS": f"-m 'not full and not slow' {os.environ.get('PYTEST_ADDOPTS', '')}",
        "OMP_WAIT_POLICY": "passive",
    }
    arguments = sys.argv[1:] or ["-n", "2", "--dist", "worksteal", "test"]
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *arguments], cwd=folder, env=environment
    ).returncode


if __name__ == "__main__":
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        sys.exit(main(Path(temporary)))
