"""SJLTProjection's interface, and the errors of it and of the functions."""

import numpy as np
import pytest
import torch
from support import make, needs_cuda, normal

import sjlt
from sjlt import SJLTProjection
from sjlt._backend import extension


def test_the_public_names():
    names = {name for name in dir(sjlt) if not name.startswith("_")}
    assert names - {"sklearn"} == set(sjlt.__all__)  # which is there once something imports it
    names = {name for name in dir(sjlt.attribution) if not name.startswith("_")}
    assert names == set(sjlt.attribution.__all__)
    assert {name for name in dir(sjlt._C) if not name.startswith("_")} == {
        "sjlt_projection_cuda",
        "sjlt_transpose_cuda",
    }


def test_attributes_of_the_0_1_interface():
    proj = SJLTProjection(1024, 128, 4, 100, 7)
    assert (proj.original_dim, proj.proj_dim, proj.c) == (1024, 128, 4)
    assert (proj.threads, proj.fixed_blocks, proj.normalization_factor) == (96, 7, 0.5)
    assert proj.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert (proj.get_compression_ratio(), proj.get_sparsity_ratio()) == (8, 1 - 4 / 128)


def test_cuda_info():
    info = sjlt.get_cuda_info()
    assert info.pop("cuda_available") is sjlt.CUDA_AVAILABLE is torch.cuda.is_available()
    assert info.pop("extension_available") is sjlt.EXTENSION_AVAILABLE is True
    if torch.cuda.is_available():
        assert info.pop("devices")[0] == torch.cuda.get_device_name(0)
        assert info.keys() == {"cuda_version", "cudnn_version", "device_count", "current_device"}
    else:
        assert not info


def test_the_seed_comes_from_the_global_generator_unless_given(device):
    torch.manual_seed(5)
    first, second = (SJLTProjection(64, 8, device=device) for _ in range(2))
    torch.manual_seed(5)
    state = torch.get_rng_state()
    SJLTProjection(64, 8, device=device, seed=1)
    assert torch.get_rng_state().equal(state)
    assert SJLTProjection(64, 8, device=device).seed == first.seed != second.seed


def test_the_module_and_the_functions_share_the_matrix(device):
    proj = SJLTProjection(500, 30, 4, device=device)
    x = normal(2, 3, 500, device=device)
    y = proj(x)
    assert y.equal(sjlt.project(x, 30, 4, seed=proj.seed))
    assert proj.transpose(y).equal(sjlt.transpose(y, 500, 4, seed=proj.seed))
    assert proj(x[0, 0]).shape == (30,)


def test_a_seeded_module_stores_no_matrix(device):
    proj = SJLTProjection(10**12, 4096, 8, device=device)
    assert sum(tensor.nbytes for tensor in proj.state_dict().values()) == 40


def test_input_is_moved_to_the_modules_device(device, form):
    proj, matrix = make(form, 100, 10, 2, device)
    x = normal(3, 100)
    y = proj(x)
    assert y.device == proj.transpose(y.cpu()).device == device
    matrix.project(x).check(y)


def test_numpy_integers(device):
    proj = SJLTProjection(
        np.int32(100), np.int64(10), np.uint8(2), device=device, seed=np.uint64(2**64 - 1)
    )
    x = normal(100, 3, device=device)
    y = sjlt.project(x, np.int16(10), np.int8(2), seed=-1, dim=np.int64(0), offset=np.int32(0))
    assert proj(x, dim=np.int8(0)).equal(y)
    assert type(proj.original_dim) is int


@needs_cuda
@pytest.mark.parametrize("name", ["cuda", "cuda:0", 0, torch.device("cuda", 0)], ids=repr)
def test_ways_to_name_a_device(name):
    assert SJLTProjection(8, 4, device=name).device == torch.device("cuda:0")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"original_dim": 0}, ValueError, "original_dim must be at least 1, but is 0"),
        ({"original_dim": 2**63}, ValueError, f"at most {2**63 - 1}, but is {2**63}"),
        ({"proj_dim": -4}, ValueError, "proj_dim must be at least 1, but is -4"),
        ({"proj_dim": 2**31}, ValueError, f"at most {2**31 - 1}, but is {2**31}"),
        ({"proj_dim": 7.5}, TypeError, "proj_dim must be an integer, but is 7.5"),
        ({"c": 0}, ValueError, "c must be at least 1, but is 0"),
        ({"c": 9}, ValueError, r"c must be at most proj_dim \(8\), but is 9"),
        ({"c": True}, TypeError, "c must be an integer, but is True"),
        ({"threads": "many"}, TypeError, "threads must be an integer"),
        ({"fixed_blocks": 0}, ValueError, "fixed_blocks must be at least 1, but is 0"),
        ({"seed": 2**64}, ValueError, r"seed must be below 2\*\*64"),
        ({"seed": 1.0}, TypeError, "seed must be an integer"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        SJLTProjection(**{"original_dim": 16, "proj_dim": 8, **arguments})


@pytest.mark.parametrize("wrong", [torch.int64, torch.bool, torch.complex64], ids=str)
def test_other_dtypes_are_refused(device, form, wrong):
    proj, _ = make(form, 8, 8, 1, device)
    x = torch.ones(2, 8, dtype=wrong, device=device)
    for call in (proj, proj.transpose, lambda x: sjlt.project(x, 4, seed=0)):
        with pytest.raises(
            TypeError, match=f"float16, bfloat16, float32 or float64, but is {wrong}"
        ):
            call(x)


def test_bad_inputs_to_the_module(device, form):
    proj, _ = make(form, 16, 8, 2, device)
    x = normal(3, 15, device=device)
    with pytest.raises(ValueError, match=r"original_dim \(16\), but is 15"):
        proj(x)
    with pytest.raises(ValueError, match=r"proj_dim \(8\), but is 15"):
        proj.transpose(x)
    with pytest.raises(ValueError, match="at least 2 dimensions"):
        proj.transpose(x[0, :8])
    with pytest.raises(ValueError, match="is a scalar"):
        proj(x[0, 0])
    with pytest.raises(IndexError, match="from -2 to 1 for x, but is 2"):
        proj(x, dim=2)
    with pytest.raises(TypeError, match=r"torch\.Tensor, but is ndarray"):
        proj(np.ones((3, 16)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"offset": -1}, ValueError, "offset must be at least 0, but is -1"),
        ({"offset": 2**63 - 15}, ValueError, r"below 2\*\*63, but 16 start at"),
        ({"out": torch.zeros(3, 9)}, ValueError, r"shape \[3, 8\], but has \[3, 9\]"),
        ({"out": torch.zeros(3, 8, dtype=torch.int32)}, TypeError, "out must be float16"),
        ({"out": torch.zeros(3, 8, device="meta")}, ValueError, "but is on meta"),
        (
            {"out": torch.zeros(3, 8), "out_dtype": torch.half},
            TypeError,
            "but out is torch.float32",
        ),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be float16"),
        ({"x": torch.ones(3, 0)}, ValueError, "original_dim must be at least 1, but is 0"),
        ({"layout": torch.sparse_coo}, ValueError, "layout must be .* but is torch.sparse_coo"),
        ({"layout": torch.sparse_csr}, ValueError, "needs a sparse input"),
    ],
)
def test_bad_arguments_to_project(arguments, error, message):
    with pytest.raises(error, match=message):
        sjlt.project(**{"x": torch.ones(3, 16), "proj_dim": 8, "seed": 0, **arguments})


def test_a_build_for_another_pytorch_gives_the_command_to_rebuild(tmp_path):
    record = tmp_path / "record.txt"
    with pytest.raises(ImportError, match=r"not built .* pip install --no-build-isolation -e \."):
        extension._check_build(record)
    record.write_text("1.13.0")
    with pytest.raises(ImportError, match=r"built for PyTorch 1\.13\.0, .* pip install"):
        extension._check_build(record)
