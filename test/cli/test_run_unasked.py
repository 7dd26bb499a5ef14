"""With no `--with`, a layer answers only what nothing else can, and says so."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import points_kernels as pk
from points_kernels.cli import _run, main
from points_kernels.compat import spconv, torchsparse
from points_kernels.compat._registry import LAYERS, Layer, unasked_answers
from support.scripts import run_script

ROOT = Path(pk.__file__).parents[1]
STAND_IN = "pcdet_ops.version"
HOSTED = Layer(
    "hosted",
    replaces=None,
    also={"host.ops.compiled": STAND_IN, "generic": STAND_IN},
    gpu_only={"host.kernels": STAND_IN},
    extensions={"_backend": STAND_IN},
)


@pytest.fixture
def environment_of(monkeypatch):
    """The environment in which `run` starts a program."""
    monkeypatch.setitem(LAYERS, HOSTED.name, HOSTED)

    def environment_of(*options, has_gpu=False):
        started = []
        monkeypatch.setattr("torch.cuda.is_available", lambda: has_gpu)
        monkeypatch.setattr(_run, "become", lambda program, environment: started.append(environment))
        main(["run", *options, "--", "python"])
        return started[0]

    return environment_of


@pytest.fixture
def python(environment_of, tmp_path):
    """Runs a script among some files, as `run` would, but with torch already imported. Gives its stderr."""

    def python(script, files=(), options=(), **machine):
        for name, text in dict(files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        answers = environment_of(*options, **machine)[_run.ANSWERS]
        (tmp_path / "script.py").write_text(f"""
import importlib, os, runpy, sys
os.environ[{_run.ANSWERS!r}] = {answers!r}
sys.meta_path.insert(0, runpy.run_path({_run.FOLDER!r} + "/sitecustomize.py")["_DormantFinder"]())
def is_ours(name):
    return importlib.import_module(name).__name__.startswith("points_kernels.compat.")
{script}""")
        result = run_script(tmp_path / "script.py")
        assert result.returncode == 0, result.stderr
        return result.stderr.splitlines()

    return python


def test_the_layers_that_come_unasked_agree_on_every_name():
    claims = {claim for layer in LAYERS.values() if not layer.by_name for claim in layer.answers().items()}
    assert len(claims) == len(dict(claims))


def test_a_missing_import_is_answered_and_named_once(python):
    script = """
import spconv.pytorch, torchsparse
from cumm import tensorview
assert is_ours("spconv") and is_ours("cumm.tensorview") and torchsparse.__version__.startswith("2.1")
"""
    assert python(script) == [
        "points_kernels: the spconv layer stands in for spconv",
        "points_kernels: the torchsparse layer stands in for torchsparse",
    ]


def test_whatever_is_installed_or_local_wins(python):
    files = {"generic.py": "", "spconv/__init__.py": "", "pointops/functions/own.py": ""}
    script = "import pointops.functions.own; assert not any(map(is_ours, ['generic', 'spconv', 'pointops']))"
    assert python(script, files) == []


def test_a_folder_of_sources_does_not_win(python):
    files = {"host/ops/compiled/kernel.cpp": "", "generic/setup.py": "", "generic/wrapper.py": ""}
    assert len(python("assert is_ours('host.ops.compiled') and is_ours('generic')", files)) == 1


@pytest.mark.parametrize("has_gpu", [False, True])
def test_python_that_needs_a_gpu_is_replaced_if_there_is_none(python, has_gpu):
    python(f"assert is_ours('host.kernels') != {has_gpu}", {"host/kernels.py": ""}, has_gpu=has_gpu)


def test_a_probe_finds_no_parent_and_no_layer_that_comes_by_name(environment_of, monkeypatch, tmp_path):
    monkeypatch.setitem(LAYERS, "pointops", replace(LAYERS["pointops"], by_name=True))
    script = """
import sys
from importlib.util import find_spec
print(*filter(find_spec, ["host", "pcdet", "pytorch3d", "pointnet2", "pointops", "spconv"]))
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, env=environment_of(), cwd=tmp_path, text=True) == "spconv\n"


@pytest.mark.parametrize(("named", "found"), [("torchsparse_legacy", True), ("torchsparse", False)])
def test_a_list_is_exact_unless_its_layers_come_only_by_name(python, named, found):
    script = f"""
import importlib.util, torchsparse
assert torchsparse.__name__.endswith({named!r}) and bool(importlib.util.find_spec("spconv")) == {found}
"""
    assert python(script, options=["--with", named]) == []


@pytest.mark.parametrize(
    ("options", "batch", "is_last", "refused"),
    [
        ([], "torch.zeros(90)", True, True),
        ([], "torch.arange(90) // 3", True, True),
        ([], "torch.arange(90) % 2", True, True),
        ([], "torch.zeros(90)", False, False),
        ([], "torch.arange(90) // 3", False, False),
        (["--with", "torchsparse"], "torch.zeros(90)", True, False),
    ],
)
def test_coordinates_for_the_older_torchsparse_are_refused(python, options, batch, is_last, refused):
    script = f"""
import torch, torchsparse
xyz = torch.arange(270).view(90, 3) % 20
coords = torch.column_stack([{batch}, xyz]).int().roll(-{is_last}, 1)
try:
    torchsparse.SparseTensor(torch.ones(90, 1), coords)
except ValueError as error:
    print(error, file=sys.stderr)
"""
    assert any("--with torchsparse_legacy" in line for line in python(script, options=options)) == refused


def test_code_for_an_older_version_is_told_its_layer():
    with pytest.raises(TypeError, match="--with torchsparse_legacy"):
        torchsparse.nn.Conv3d(1, 1, 3, 1, 1, False, False)  # as mmdetection3d calls it
    with pytest.raises(AttributeError, match="--with spconv_legacy"):
        spconv.SubMConv3d(1, 1, 3)


def test_mmdetection3ds_scoring_is_announced_as_mmcv():
    [scoring] = LAYERS["mmcv"].gpu_only
    assert unasked_answers(has_gpu=False)[scoring].unasked == "mmcv"


def test_an_inner_run_keeps_the_layers_that_the_outer_one_named(environment_of, python, monkeypatch):
    monkeypatch.setenv(_run.ANSWERS, environment_of("--with", "torchsparse_legacy")[_run.ANSWERS])
    python("import torchsparse; assert torchsparse.__name__.endswith('legacy')")


# A stand-in, which is quick to import and compiles nothing.
CPP_EXTENSION = """
import torch.utils
sys.modules.pop("torch.utils.cpp_extension", None)
torch.utils.__path__.insert(0, os.path.join(os.path.dirname(__file__), "utils"))
"""
COMPILERS = """
def load(name, sources): return "compiled"
def load_inline(name, cpp_sources): return "compiled"
"""


@pytest.mark.parametrize(
    ("options", "has_gpu", "toolkit", "ours"),
    [
        ([], False, "/cuda", True),
        ([], True, None, True),
        ([], True, "/cuda", False),
        (["--with", "hosted"], True, "/cuda", True),
    ],
)
def test_an_extension_is_answered_unless_it_could_be_compiled(python, options, has_gpu, toolkit, ours):
    script = f"""{CPP_EXTENSION}
from torch.utils.cpp_extension import load, load_inline
assert load("other", []) == load_inline(name="other", cpp_sources="") == "compiled"
for found in load(name="_backend", sources=[]), load_inline("_backend", ""):
    assert found is sys.modules["points_kernels.compat.{STAND_IN}"] if {ours} else found == "compiled"
"""
    files = {"utils/cpp_extension.py": f"CUDA_HOME = {toolkit!r}{COMPILERS}"}
    assert len(python(script, files, options, has_gpu=has_gpu)) == (ours and not options)


def test_install_answers_an_extension_after_torchs_module_is_imported(python):
    script = f"""{CPP_EXTENSION}
import torch.utils.cpp_extension
from points_kernels import compat
compat._LAYERS["own"] = compat._registry.Layer("own", replaces=None, extensions={{"_own": "{STAND_IN}"}})
compat.install("own")
assert torch.utils.cpp_extension.load("_own", []) is compat.pcdet_ops.version
"""
    assert python(script, {"utils/cpp_extension.py": COMPILERS}) == []


# How PyG 2.8 looks for its optional packages.
PYG_PROBES = """
import importlib.util, warnings
import pyg_lib
WITH_PYG_LIB, WITH_KNN = True, hasattr(pyg_lib.ops, "knn")
try:
    import torch_scatter
    WITH_TORCH_SCATTER = True
except ImportError:
    WITH_TORCH_SCATTER = False
if importlib.util.find_spec("torch_cluster"):
    warnings.warn("'torch-cluster' is no longer necessary and is being ignored.", DeprecationWarning)
"""


def test_pyg_gains_the_point_ops_and_keeps_its_own_way_with_the_rest(python):
    script = """
import warnings; warnings.simplefilter("error")
from torch_geometric import typing
assert typing.WITH_KNN and not typing.WITH_PYG_LIB and not typing.WITH_TORCH_SCATTER
warnings.simplefilter("ignore")
assert is_ours("torch_scatter")
"""
    assert len(python(script, {"torch_geometric/typing.py": PYG_PROBES})) == 2


@pytest.mark.full
def test_a_program_and_its_subprocess_print_one_line(tmp_path):
    script = "import subprocess as s, sys, pointops; s.check_call([sys.executable, '-c', 'import pointops'])"
    result = subprocess.run(
        [sys.executable, "-m", "points_kernels", "run", "--", sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr.count("\n")) == (0, 1), result.stderr
