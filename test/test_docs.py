"""The manual's code runs, and it describes every command. `make docs` checks its links."""

import argparse
import re

import pytest

from points_kernels.cli._main import COMMANDS
from support.native_build import ROOT
from support.scripts import run_script
from support.systems import ON_LINUX

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
}


def python_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE))


def write_scans(folder):
    (folder / "room.bin").write_bytes(bytes(2 * 6 * 4))
    (folder / "survey.txt").write_text("1 5.5 4.5 0.5\n2 6.5 4.5 0.5\n")
    laspy = pytest.importorskip("laspy")
    tile = laspy.create()
    tile.x, tile.y, tile.z, tile.classification = [0, 1], [0, 1], [0, 1], [2, 6]
    tile.write(folder / "tile.laz")


@pytest.mark.parametrize("page", sorted(filter(python_in, PAGES)))
def test_code_runs(page, tmp_path):
    if "from emulator import" in python_in(page) and not ON_LINUX:
        pytest.skip("the emulator needs Linux")
    if "tile.laz" in python_in(page):
        write_scans(tmp_path)
    (tmp_path / "page.py").write_text(python_in(page), "utf-8")
    result = run_script(tmp_path / "page.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_of_a_command_is_described(name):
    parser = argparse.ArgumentParser(add_help=False)
    COMMANDS[name].add_arguments(parser)
    section = PAGES["docs/command-line.md"].split(f"\n## {name}\n")[1].split("\n## ")[0]
    options = set(re.findall(r"--[\w-]+", parser.format_usage()))
    assert set(re.findall(r"^\| `(--[\w-]+)", section, re.MULTILINE)) == options


def test_the_matrix_the_workflow_and_the_manual_name_the_same_torch_releases():
    makefile = (ROOT / "Makefile").read_text()
    releases = re.search(r"^TORCH_VERSIONS \?= (.*)", makefile, re.MULTILINE)[1].split()
    assert f"torch: [{', '.join(releases)}]" in (ROOT / ".github/workflows/test.yml").read_text()
    *earlier, newest = (release.rpartition(".")[0] for release in releases)
    for page in "README.md", "CONTRIBUTING.md", "docs/install.md":
        assert f"{', '.join(earlier)} and {newest}" in " ".join(PAGES[page].split()), page
