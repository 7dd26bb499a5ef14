"""`run` puts a program and everything below it on the layers, and otherwise stays out of its way."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import points_kernels as pk
from points_kernels.cli import main

ROOT = Path(pk.__file__).parents[1]
RUN = [sys.executable, "-m", "points_kernels", "run"]
REPORT = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"
ODD_ARGUMENTS = ["--", "--with", "-h", "two words", "$HOME", "*", "a;b", ""]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """What the user has on PYTHONPATH: an original that does not load, and a sitecustomize."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "torch_scatter.py").write_text("raise ImportError('undefined symbol')")
    (folder / "sitecustomize.py").write_text("OWNER = 'user'")
    (folder / "pytorch3d").mkdir()
    (folder / "pytorch3d" / "__init__.py").write_text("REAL = True")
    return folder


@pytest.fixture(scope="module")
def reported(site):
    """The exit status, arguments and environment of one program, since each `run` has to import torch."""
    command = [*RUN, "--with", "torch_scatter,pytorch3d", "--with", "torchsparse", "--"]
    result = subprocess.run(
        [*command, sys.executable, "-c", REPORT, *ODD_ARGUMENTS],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(site)},
        stdout=subprocess.PIPE,
    )
    return result.returncode, *json.loads(result.stdout)


def python(script, environment, folder):
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_arguments_and_the_exit_status_pass_through(reported):
    assert reported[:2] == (7, ODD_ARGUMENTS)


def test_a_process_that_imports_no_layer_loads_nothing_more(reported, site, tmp_path):
    script = "import sys, sitecustomize; print(sitecustomize.OWNER, sys.path, sorted(sys.modules))"
    plain = python(script, os.environ | {"PYTHONPATH": str(site)}, tmp_path)
    assert plain.startswith("user") and python(script, reported[2], tmp_path) == plain


def test_the_user_needs_no_sitecustomize(reported, tmp_path):
    environment = reported[2] | {"PYTHONPATH": reported[2]["PYTHONPATH"].split(os.pathsep)[0]}
    script = (
        "import importlib.util, sys; assert importlib.util.find_spec('torch_scatter'); print(*sys.modules)"
    )
    assert "torch" not in python(script, environment, tmp_path).split()


def test_layers_win_over_originals_and_agree_with_install(reported, tmp_path):
    script = """
import torch_scatter
from points_kernels import compat
compat.install("torch_scatter", "pytorch3d", "torchsparse_legacy")
import pytorch3d._C, torchsparse
assert torch_scatter is compat.torch_scatter and torchsparse is compat.torchsparse_legacy
assert pytorch3d.REAL and pytorch3d._C is compat.pytorch3d
"""
    python(script, reported[2], tmp_path)


@pytest.mark.linux
def test_signals_reach_the_program_as_if_it_ran_alone():
    script = "grep SigIgn /proc/$$/status; exec sleep 60"
    with subprocess.Popen(
        [*RUN, "--with", "spconv", "--", "sh", "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as process:
        ignored = int(process.stdout.readline().split()[1], 16)
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    assert not ignored & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


TRAINING = """
import os, torch, torch_scatter

def pooled(values):
    return torch_scatter.scatter_max(torch.tensor(values), torch.tensor([0, 0, 1]))[0].tolist()

if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": pooled}
    print(os.environ["RANK"], *torch.utils.data.DataLoader([1.0, 5.0, 2.0], batch_size=3, **options))
"""


@pytest.mark.full
def test_a_torchrun_rank_and_its_spawned_worker_run_on_the_layers(site, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    text = subprocess.check_output(
        [*RUN, "--with", "torch_scatter", "--", *torchrun, tmp_path / "train.py"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(site)},
        text=True,
        timeout=120,
    )
    assert text == "0 [5.0, 2.0]\n"


@pytest.mark.linux
def test_an_inner_run_adds_to_the_outer_ones_layers(monkeypatch, reported, tmp_path):
    started = []
    monkeypatch.setattr(os, "environ", reported[2])
    monkeypatch.setattr(os, "execvpe", lambda file, arguments, environment: started.append(environment))
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    main(["run", "--with", "torchsparse_legacy", "python"])
    monkeypatch.undo()
    script = "import sitecustomize as s, torch_scatter, torchsparse; print(s.OWNER, torchsparse.__name__)"
    assert python(script, started[0], tmp_path) == "user points_kernels.compat.torchsparse_legacy\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--with", "torch-scatter", "--", "false"], "'torch_points_kernels', 'torch_scatter'"),
        (["--with", "torchsparse,torchsparse_legacy", "--", "false"], "name only one"),
        (["--with", "spconv"], "give the command"),
        (["--with", "spconv", "--"], "give the command"),
        ([], "give the command"),
        (["--with", "spconv", "--", "./absent"], "cannot start './absent': No such file"),
        (["--with", "spconv", "--", "./absent.py"], "try `-- python ./absent.py`"),
    ],
)
def test_mistakes_get_one_line(capsys, arguments, cause):
    assert main(["run", *arguments]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and cause in line
    if sys.platform != "win32":  # which has no SIGPIPE
        assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN
