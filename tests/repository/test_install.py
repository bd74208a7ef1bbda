"""The build's messages, with stand-in compilers, and `python -m sjlt`. Nothing is compiled."""

import os
import runpy
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import setuptools
import torch
from torch.torch_version import TorchVersion
from torch.utils import cpp_extension

import sjlt
from sjlt import __main__ as self_check
from sjlt._backend import extension, fallback, info

ROOT = Path(__file__).parents[2]
# As CUDA's crt/host_config.h words it.
TOO_NEW = (
    "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 13 are "
    "not supported! The nvcc flag -allow-unsupported-compiler can be used to override this"
)


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Stands in for PyTorch's CUDA version, the toolkit and the GPU."""
    environment = {"PATH": os.environ["PATH"], "CXX": script(tmp_path / "g++", "exit 1")}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "hip", None)

    def describe(torch_cuda="12.4", nvcc="12.4", compiling="exit 0", gpu=False, **variables):
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
        environment.update(variables)
        if nvcc:
            banner = f"Cuda compilation tools, release {nvcc}, V{nvcc}.1"
            body = f'[ "$1" = --version ] && echo "{banner}" && exit\n{compiling}'
            script(tmp_path / "bin" / "nvcc", body)

    return describe


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs setup.py with `compile` in place of compiling. Gives the sources and the record."""

    def run(compile=lambda command: None):
        options = {}
        monkeypatch.setattr(setuptools, "setup", options.update)
        monkeypatch.setattr(cpp_extension.BuildExtension, "run", compile)
        runpy.run_path(str(ROOT / "setup.py"))
        command = options["cmdclass"]["build_ext"](setuptools.Distribution(options))
        command.build_lib = str(tmp_path)
        command.ensure_finalized()
        (tmp_path / "sjlt").mkdir()
        command.run()
        return options["ext_modules"][0].sources, tmp_path / "sjlt" / "_built_for.txt"

    return run


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"nvcc": None, "gpu": True}, r"nvcc was not found.\nSet CUDA_HOME to a CUDA 12.4"),
        ({"nvcc": None, "TORCH_CUDA_ARCH_LIST": "9.0"}, "nvcc was not found"),
        ({"nvcc": "13.0"}, r"is CUDA 13.0, but PyTorch .* 12.4.\nSet CUDA_HOME to a CUDA 12.4"),
        ({"nvcc": "12.0"}, r"is CUDA 12.0, but the kernels need 12.1 or later.\nSet CUDA_HOME"),
        ({"torch_cuda": "11.8", "nvcc": "11.8"}, r"need 12.1 or later.\nInstall a PyTorch"),
        ({"compiling": f"echo '{TOO_NEW}' >&2; exit 1"}, r"later than 13 .*\n.* CC=gcc-12"),
        ({"compiling": 'echo "$1 $2" >&2; exit 1', "CC": "cc9"}, r"file: -ccbin cc9.\nCheck"),
        ({"TORCH_CUDA_ARCH_LIST": "sm_90"}, r"\(sm_90\).*\nCorrect TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_an_unusable_toolkit_gives_two_lines(machine, build, setting, message):
    machine(**setting)
    with pytest.raises(SystemExit, match=message) as refusal:
        build(compile=lambda command: pytest.fail("it went on to compile"))
    _, fix = str(refusal.value).splitlines()
    assert "SJLT_CPU_ONLY=1" in fix


def test_a_compiler_that_only_pytorch_refuses(machine, build, monkeypatch):
    machine()
    monkeypatch.setitem(cpp_extension.CUDA_GCC_VERSIONS, "12.4", ((6, 0), (14, 0)))
    with pytest.raises(SystemExit, match=r"g\+\+ \(99.1\).*<14.0.*\n.* CXX=g\+\+-12"):
        build(lambda command: cpp_extension._check_cuda_version("g++", TorchVersion("99.1")))


def test_a_missing_compiler(machine, build, tmp_path):
    machine(CXX=str(tmp_path / "absent"))
    with pytest.raises(SystemExit, match=r"absent was not found. Install g\+\+"):
        build()


def test_an_old_pytorch(machine, build, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1+cu124"))
    with pytest.raises(SystemExit, match=r"needs PyTorch 2.6 or later, but 2.5.1"):
        build()


def test_a_build_that_cannot_see_pytorch(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SystemExit, match=r"\n +pip install --no-build-isolation \.$"):
        build()


@pytest.mark.parametrize(
    ("setting", "architectures"),
    [
        ({"nvcc": "12.1"}, {"sm_75", "sm_80", "sm_90", "compute_90"}),
        ({"nvcc": "12.6", "TORCH_CUDA_ARCH_LIST": "8.6"}, {"sm_86"}),
    ],
)
def test_a_cuda_build_records_its_architectures(machine, build, setting, architectures):
    machine(**setting)
    sources, record = build()
    assert "csrc/cuda/project/tensor.cu" in sources
    assert set(extension._check_build(record).split()) == architectures


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"nvcc": None}, "nvcc was not found. Set CUDA_HOME"),
        ({"nvcc": "13.0", "gpu": True, "SJLT_CPU_ONLY": "1"}, "SJLT_CPU_ONLY was set. Unset it"),
        ({"torch_cuda": None}, "was not a CUDA build"),
    ],
)
def test_a_cpu_build_explains_itself_on_a_gpu(machine, build, monkeypatch, setting, reason):
    machine(**setting)
    sources, record = build()
    assert not any(source.endswith(".cu") for source in sources)
    monkeypatch.setattr(extension, "_cuda_note", extension._check_build(record))
    monkeypatch.setattr(extension.native, "_with_cuda", False)
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    with pytest.warns(UserWarning, match=f"{reason}.*: pip install .*--no-deps"):
        fallback.warn_once.__wrapped__("cuda")


@pytest.mark.parametrize(
    ("torch_cuda", "has_driver", "count"), [(None, True, 1), (None, False, 0), ("12.4", True, 0)]
)
def test_a_cpu_only_pytorch_beside_a_gpu(tmp_path, monkeypatch, torch_cuda, has_driver, count):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        info._warn_of_unusable_gpu(tmp_path if has_driver else tmp_path / "absent")
    assert ["not a CUDA build" in str(each.message) for each in caught] == [True] * count


def test_pytorch_changed_after_the_build(machine, build, monkeypatch):
    machine()
    _, record = build()
    monkeypatch.setattr(torch, "__version__", "9.0.0")
    with pytest.raises(ImportError, match=r"but 9.0.0 is installed.* pip install .*--no-deps"):
        extension._check_build(record)


@pytest.mark.parametrize(("platform", "has_openmp"), [("linux", True), ("darwin", False)])
def test_openmp_is_left_out_for_apples_compiler(machine, monkeypatch, platform, has_openmp):
    machine(SJLT_CPU_ONLY="1")
    options = {}
    monkeypatch.setattr(setuptools, "setup", options.update)
    monkeypatch.setattr(sys, "platform", platform)
    runpy.run_path(str(ROOT / "setup.py"))
    (module,) = options["ext_modules"]
    for flags in (module.extra_compile_args["cxx"], module.extra_link_args):
        assert ("-fopenmp" in flags) == has_openmp


@pytest.mark.parametrize("status", [0, 1])
def test_make_shows_progress_and_a_failure(tmp_path, status):
    for name in ("Makefile", "setup.py", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "csrc").mkdir()
    output = "  [1/2] c++ -I/a/csrc -c -c /a/csrc/cpu/simd.cpp -o /b/csrc/cpu/simd.o -O3\n  details"
    body = f'case "$*" in *--editable*) echo "{output}"; exit {status};; esac'
    command = ["make", "demo", f"PYTHON={script(tmp_path / 'python', body)}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "\n[1/2] csrc/cpu/simd.cpp\n" in result.stdout
    assert ("details" in result.stdout) == bool(result.returncode) == bool(status)
    assert bool(list(tmp_path.glob("build/installed-*"))) == (not status)


def test_the_self_check_passes():
    command = [sys.executable, "-m", "sjlt"]
    output = subprocess.check_output(command, cwd=Path(sjlt.__path__[0]).parent, text=True)
    assert f"sjlt {sjlt.__version__}" in output
    assert f"PyTorch {torch.__version__}" in output
    assert output.count("): ok\n") == 1 + torch.cuda.device_count()


def crash(result):
    raise RuntimeError("no kernel image is available")


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("fault", [torch.neg, lambda result: result * torch.nan, crash])
@pytest.mark.parametrize("name", ["project", "transpose"])
def test_the_self_check_fails(monkeypatch, capsys, name, fault):
    correct = getattr(sjlt, name)
    monkeypatch.setattr(sjlt, name, lambda *args, **kwargs: fault(correct(*args, **kwargs)))
    with pytest.raises(SystemExit) as stop:
        runpy.run_module("sjlt", run_name="__main__")
    assert stop.value.code == 1
    assert capsys.readouterr().out.count("): FAILED\n") == 1 + torch.cuda.device_count()


def test_the_self_check_compares_with_the_known_columns(monkeypatch):
    monkeypatch.setattr(self_check, "KNOWN_COLUMNS", [(0, 128, 0, {84: 1})])
    assert self_check.main() == 1
