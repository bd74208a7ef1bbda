"""Saving, loading, copying and moving a module keep its matrix and its form."""

import copy
import hashlib
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from support import integers, make, normal
from torch.distributed import checkpoint
from torch.fx.experimental.proxy_tensor import make_fx

from sjlt import GraSSProjection, SJLTProjection

SIZES = 200, 24, 3


def assert_is(proj, form, matrix):
    assert f"form={form}" in repr(proj)
    x = normal(3, matrix.d)
    matrix.project(x).check(proj(x))


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda proj: pickle.loads(pickle.dumps(proj)),
        lambda proj: saved_and_loaded(proj, weights_only=False, map_location="cpu"),
    ],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_copies(device, form, duplicate):
    proj, matrix = make(form, *SIZES, device)
    assert_is(duplicate(proj), form, matrix)
    assert_is(proj, form, matrix)


def test_pickles_name_only_the_public_class():
    assert b"sjlt._" not in pickle.dumps(SJLTProjection(*SIZES))


@pytest.mark.parametrize("target_form", ["seeded", "tables"])
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "store",
    [saved_and_loaded, lambda state: safetensors.torch.load(safetensors.torch.save(state))],
    ids=["torch.save", "safetensors"],
)
def test_each_form_loads_into_each(device, form, target_form, assign, store):
    source, matrix = make(form, *SIZES, device, seed=1)
    target, _ = make(target_form, *SIZES, device, seed=2)
    state = store(torch.nn.Sequential(source).state_dict())
    torch.nn.Sequential(target).load_state_dict(state, assign=assign)
    assert_is(target, form, matrix)


@pytest.mark.parametrize("target_form", ["seeded", "tables"])
def test_assigning_a_state_takes_on_its_device(device, form, target_form):
    source, matrix = make(form, *SIZES, device, seed=1)
    target = make(target_form, *SIZES, "cpu", seed=2)[0].to("meta")
    target.load_state_dict(source.state_dict(), assign=True)
    assert {buffer.device for buffer in target.buffers()} == {device}
    assert_is(target, form, matrix)


def test_the_stored_layout_of_format_1():
    state = SJLTProjection(*SIZES, seed=2**64 - 2).state_dict()
    digest = hashlib.sha256(np.array([1, 200, 24, 3, -2], "<i8").tobytes()).digest()
    checksum = 2**54 + int(np.frombuffer(digest, "<u8")[0]) % 2**54 | 1
    assert {name: value.tolist() for name, value in state.items()} == {
        "sizes_and_seed": [checksum, 200, 24, 3, -2]
    }


def test_a_0_1_state_dict_loads_strictly(device, form):
    source, matrix = make("tables", *SIZES, "cpu", seed=1)
    state = {"rand_indices": source.rand_indices, "rand_signs": source.rand_signs}
    alone, inside = (make(form, *SIZES, device)[0] for _ in range(2))
    alone.load_state_dict(state)
    nested = {f"0.{name}": table for name, table in state.items()}
    torch.nn.Sequential(inside).load_state_dict(nested)
    for proj in (alone, inside):
        assert_is(proj, "tables", matrix)
        assert proj.device == device
    assert len(state) == len(nested) == 2


def table_state(d=200, k=24, c=3, without=()):
    state = make("tables", d, k, c, "cpu", seed=1)[0].state_dict()
    return {name: value for name, value in state.items() if name not in without}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"sizes_and_seed": torch.tensor([1, 200, 25, 3, 0])}, r"\(200, 25, 3\) in the state_dict"),
        ({"sizes_and_seed": torch.tensor([2, 200, 24, 3, 0, 9])}, "format 2, .* upgrade sjlt"),
        ({"sizes_and_seed": torch.tensor([1.0, 200, 24, 3, 5])}, "must be an int64 vector"),
        (table_state(k=20), r"\(200, 20, 3\) in the state_dict"),
        (table_state(c=2, without=["sizes_and_seed"]), r"shape \[200, 3\], but has \[200, 2\]"),
        (table_state(k=30, without=["sizes_and_seed"]), r"\[0, 24\), but holds 29"),
        (table_state(without=["rand_signs"]), "only rand_indices"),
        (table_state(without=["rand_indices", "rand_signs"]), "which were left out"),
        ({}, "Missing key"),
    ],
)
def test_a_refused_state_dict_changes_nothing(device, form, state, message):
    proj, matrix = make(form, *SIZES, device)
    with pytest.raises(RuntimeError, match=message):
        proj.load_state_dict(state)
    assert_is(proj, form, matrix)


def test_a_loader_that_copies_into_the_buffers(device):
    (saved, matrix), proj = make("tables", *SIZES, device), SJLTProjection(*SIZES, device=device)
    state, seeded = saved.state_dict(), copy.deepcopy(proj.state_dict())
    proj.rand_signs.neg_()
    for each in (proj, copy.deepcopy(proj)):
        for name, buffer in each.named_buffers():
            buffer.copy_(state[name])
        assert_is(each, "tables", matrix)
    proj.load_state_dict(seeded)
    with pytest.raises(ValueError, match="which were left out"):
        proj.sizes_and_seed.copy_(state["sizes_and_seed"])


def test_casts_and_moves_of_a_parent(device, form):
    proj, matrix = make(form, 200, 5000, 3, "cpu", seed=2**62 + 1)
    parent = torch.nn.Sequential(proj)
    parent.share_memory().half().double().to(device).type(torch.float16).bfloat16().to(device)
    assert proj.device == device
    assert_is(proj, form, matrix)
    parent.cpu()
    assert proj.device.type == "cpu"
    proj.device = device
    assert proj.device == device
    assert_is(proj, form, matrix)


def test_the_seed_survives_the_meta_device(device):
    proj, matrix = make("seeded", *SIZES, "meta")
    assert proj(torch.empty(5, 200, device="meta")).shape == (5, 24)
    assert_is(proj.to_empty(device=device), "seeded", matrix)

    source, matrix = make("seeded", *SIZES, device, seed=99)
    proj.load_state_dict(source.state_dict())
    assert_is(proj.to("meta").to_empty(device=device), "seeded", matrix)


def test_a_module_made_in_inference_mode_can_be_loaded_into(device, form):
    with torch.inference_mode():
        proj, _ = make(form, *SIZES, device)
    source, matrix = make(form, *SIZES, device, seed=1)
    proj.load_state_dict(source.state_dict())
    assert_is(proj, form, matrix)


def test_to_empty_keeps_tables(device):
    proj, matrix = make("tables", *SIZES, "cpu")
    assert_is(proj.to_empty(device=device), "tables", matrix)
    proj, matrix = make("seeded", *SIZES, "meta")
    assert proj.rand_indices.is_meta
    assert_is(proj.to_empty(device=device), "tables", matrix)


@pytest.mark.parametrize("order", [list, sorted])
def test_functional_call_with_tables_leaves_a_seeded_modules_matrix(device, order):
    proj, matrix = make("seeded", *SIZES, device)
    other, other_matrix = make("tables", *SIZES, device, seed=1)
    x = normal(3, 200, device=device)
    state = dict(order(other.state_dict().items()))
    other_matrix.project(x).check(torch.func.functional_call(proj, state, x))
    matrix.project(x).check(proj(x))


def test_functional_call_never_leaves_anothers_tables_behind(device):
    (proj, matrix), (other, _) = make("seeded", *SIZES, device), make("tables", *SIZES, device, 1)
    with pytest.raises(RuntimeError, match="read rand_indices once"):
        torch.func.functional_call(proj, dict(other.named_buffers()), normal(3, 200))
    assert_is(proj, "seeded", matrix)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("store", [dict, saved_and_loaded])
def test_functional_call_refuses_a_seed_for_tables(device, store, compiled):
    (proj, _), (other, _) = (make(form, *SIZES, device) for form in ("tables", "seeded"))

    def call(state, x):
        return torch.func.functional_call(proj, state, x)

    torch.compiler.reset()
    call = torch.compile(call, backend="aot_eager") if compiled else call
    with pytest.raises(ValueError, match="tables define its matrix"):
        call(store(other.state_dict()), normal(3, 200, device=device))


@pytest.mark.parametrize("factors", [(None, 2), (2, None), (2, 3)], ids=str)
def test_functional_call_refuses_another_factor(device, form, factors):
    proj, other = (make(form, *SIZES, device)[0] for _ in range(2))
    for each, factor in zip((proj, other), factors, strict=True):
        each.normalization_factor = factor or each.normalization_factor
    with pytest.raises(ValueError, match="another normalization_factor"):
        torch.func.functional_call(proj, other.state_dict(), normal(3, 200, device=device))


def test_functional_call_on_the_cpu_refuses_a_rounded_seed():
    proj = SJLTProjection(*SIZES, device="cpu")
    with pytest.raises(ValueError, match="fails its checksum"):
        state = {"sizes_and_seed": proj.sizes_and_seed.float().long()}
        torch.func.functional_call(proj, state, normal(3, 200))


def test_a_traced_state_stays_an_input(device, form):
    (proj, _), (other, matrix) = (make(form, *SIZES, device, seed) for seed in (1, 2))
    x = normal(3, 200, device=device)
    trace = make_fx(lambda state, x: torch.func.functional_call(proj, state, x))
    graph = trace(dict(proj.named_buffers()), x)
    matrix.project(x).check(graph(dict(other.named_buffers()), x))


def load_distributed_checkpoint(source, target, folder):
    checkpoint.save(source.state_dict(), checkpoint_id=folder)
    state = target.state_dict()
    checkpoint.load(state, checkpoint_id=folder)
    target.load_state_dict(state)


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing")
class TestDistributedCheckpoint:
    """It loads only the keys that the new module already has."""

    def test_the_same_form(self, device, form, tmp_path):
        source, matrix = make(form, *SIZES, device, seed=1)
        target, _ = make(form, *SIZES, device, seed=2)
        load_distributed_checkpoint(source, target, tmp_path)
        assert_is(target, form, matrix)

    def test_tables_that_were_only_read(self, device, tmp_path):
        source, matrix = make("seeded", *SIZES, device, seed=1)
        target, _ = make("seeded", *SIZES, device, seed=2)
        assert source.rand_indices.shape == (200, 3)
        load_distributed_checkpoint(source, target, tmp_path)
        assert_is(target, "seeded", matrix)

    @pytest.mark.parametrize("kind", [SJLTProjection, GraSSProjection])
    def test_written_tables(self, device, tmp_path, kind):
        source, target = (kind(300_000, 75_000, device=device, seed=seed) for seed in (1, 2))
        getattr(source, "projection", source).rand_signs.data[-1] *= -1
        x = integers(2, 300_000, device=device)
        with pytest.raises(checkpoint.CheckpointException, match="read the new module's rand_ind"):
            load_distributed_checkpoint(source, target, tmp_path)
        assert getattr(target, "projection", target).rand_indices is not None
        load_distributed_checkpoint(source, target, tmp_path)
        assert torch.equal(target(x), source(x))
