"""Averages of weights keep a module's matrix, although they compute with its integers."""

import contextlib
import copy
import io
import warnings

import pytest
import torch
from reference import Matrix
from support import integers, make
from torch.optim import swa_utils

from sjlt import FactGraSSProjection, GraSSProjection, SJLTProjection

DECAY = 0.9999
MODULES = {
    "drawn seed": lambda device: SJLTProjection(300, 200, 3, device=device),
    "small seed": lambda device: SJLTProjection(300, 200, 3, device=device, seed=7),
    "tables": lambda device: make("tables", 300, 200, 3, device)[0],
    "GraSS": lambda device: GraSSProjection(300, 20, 2, rescale=True, device=device),
    "FactGraSS": lambda device: FactGraSSProjection(300, 300, 200, device=device),
}


@pytest.fixture(params=MODULES)
def model(request, device):
    layer = torch.nn.Linear(2, 2, device=device)
    return torch.nn.Sequential(layer, MODULES[request.param](device))


def assert_same_matrix(model, other):
    x = integers(2, 300, device=model[0].weight.device)
    arguments = (x, x) if isinstance(model[1], FactGraSSProjection) else (x,)
    assert torch.equal(model[1](*arguments), other[1](*arguments))
    torch.testing.assert_close(model[1].state_dict(), other[1].state_dict(), rtol=0, atol=0)


def blend(old, new):
    return old * DECAY + new * (1 - DECAY)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"avg_fn": swa_utils.get_ema_avg_fn(DECAY)},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(DECAY)},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    ],
    ids=["default", "ema", "multi ema", "multi swa"],
)
def test_averaged_model(model, options):
    average = swa_utils.AveragedModel(model, use_buffers=True, **options)
    for value in (1, 2, 3):
        torch.nn.init.constant_(model[0].bias, value)
        average.update_parameters(model)
    assert_same_matrix(model, average.module)
    assert 1 < average.module[0].bias[0] <= 2


WRITES = {
    "copy_": lambda target, value: target.copy_(value),
    "data.copy_": lambda target, value: target.data.copy_(value),
    "data =": lambda target, value: setattr(target, "data", value),
    "[:] =": lambda target, value: target.__setitem__(slice(None), value),
    "foreach": lambda target, value: torch._foreach_copy_([target], [value]),
    "a view": lambda target, value: target.view(-1).copy_(value.view(-1)),
    "a chunk": lambda target, value: target.chunk(1)[0].copy_(value),
    "by keyword": lambda target, value: target.copy_(other=value),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(
    "tensors_of",
    [lambda model: model.state_dict().values(), lambda model: model.buffers()],
    ids=["state_dict", "buffers"],
)
def test_moving_averages_written_by_hand(model, write, tensors_of):
    average = copy.deepcopy(model)
    for old, new in zip(tensors_of(average), tensors_of(model), strict=True):
        WRITES[write](old, blend(old, new))
    assert_same_matrix(model, average)


@pytest.mark.parametrize(
    "mean",
    [
        lambda value: blend(value, value),
        lambda value: (value + value + value) / 3,
        lambda value: torch.stack([value.double()] * 5).mean(0),
    ],
    ids=["blend", "sum", "float64"],
)
def test_an_average_of_state_dicts(model, mean):
    average = copy.deepcopy(model)
    average.load_state_dict({key: mean(value) for key, value in model.state_dict().items()})
    assert_same_matrix(model, average)


def has_tables_or_masks(model):
    return len(model[1].state_dict()) > 1


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("precision", [torch.float32, torch.float64], ids=str)
def test_an_average_that_is_cast_back_and_written(model, write, precision):
    average = copy.deepcopy(model)
    refusal = pytest.raises(ValueError, match="cast back to integers")
    with refusal if has_tables_or_masks(model) else contextlib.nullcontext():
        for old, new in zip(average.buffers(), model.buffers(), strict=True):
            WRITES[write](old, blend(old.to(precision), new.to(precision)).to(old.dtype))
    assert_same_matrix(model, average)


def test_tables_that_come_before_the_seed_are_given_away_by_it(device):
    proj, _ = make("tables", 300, 200, 3, device)
    with pytest.raises(ValueError, match="Load them again"):
        for value in proj.state_dict().values():
            value.copy_(blend(value, value).to(value.dtype))


@pytest.mark.parametrize("shrinkage", [1, 1 - 2**-23], ids=["exact", "every index cut"])
def test_an_average_that_is_cast_back_and_loaded(model, shrinkage):
    average = copy.deepcopy(model)
    state = {key: (value * float(shrinkage)).to(value) for key, value in model.state_dict().items()}
    average.load_state_dict(state)
    assert_same_matrix(model, average)


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize("name", ["drawn seed", "tables", "GraSS", "FactGraSS"])
def test_an_average_does_not_load_into_another_matrix(device, name, cast):
    source, target = MODULES[name](device), MODULES[name](device)
    if name == "tables":
        target.rand_signs.neg_()
    before = copy.deepcopy(target.state_dict())
    state = {key: blend(value, value) for key, value in source.state_dict().items()}
    state = {key: value.to(before[key]) if cast else value for key, value in state.items()}
    with pytest.raises(RuntimeError, match="Only copies of one matrix can be averaged"):
        target.load_state_dict(state)
    torch.testing.assert_close(target.state_dict(), before, rtol=0, atol=0)


def test_an_average_tells_a_seed_from_its_neighbour(device):
    proj, other = (SJLTProjection(30, 8, device=device, seed=20240104 + n) for n in (0, 1))
    state = {"sizes_and_seed": proj.sizes_and_seed.float()}
    assert state["sizes_and_seed"][-1] == other.sizes_and_seed.float()[-1]
    proj.load_state_dict(state)
    assert proj.seed == 20240104
    with pytest.raises(RuntimeError, match="Only copies of one matrix can be averaged"):
        other.load_state_dict(state)


@pytest.mark.parametrize(
    "write",
    [
        lambda own, other: own.copy_((own + other) // 2),
        lambda own, other: own.add_(other),
        lambda own, other: torch._foreach_add_([own], [other]),
        lambda own, other: torch.div(own + other, 2, rounding_mode="floor", out=own),
        lambda own, other: own.__setitem__(-1, 3),
        lambda own, other: own[-1:].fill_(3),
        lambda own, other: own.set_(own + other),
        lambda own, other: own.copy_(own.bfloat16()),
    ],
    ids=range(8),
)
def test_no_write_makes_a_third_seed(device, write):
    proj, other = (SJLTProjection(30, 8, device=device, seed=seed) for seed in (2, 4))
    with pytest.raises(ValueError, match="Only copies of one matrix can be averaged"):
        write(proj.sizes_and_seed, other.sizes_and_seed)
    x = integers(2, 30, device=device)
    Matrix.seeded(30, 8, 1, 2).project(x).check(proj(x))


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_that_swaps_tensors_keeps_the_guard(model, assign):
    average, state = copy.deepcopy(model), model.state_dict()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        average.load_state_dict({key: each.clone() for key, each in state.items()}, assign=assign)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    for buffer in average.buffers():
        buffer.copy_(blend(buffer, buffer))
    assert_same_matrix(model, average)


def test_a_compiled_average(model):
    average = copy.deepcopy(model)

    @torch.compile(backend="aot_eager")
    def update(olds, news):
        for old, new in zip(olds, news, strict=True):
            old.copy_(blend(old, new))

    torch.compiler.reset()
    update(list(average.buffers()), list(model.buffers()))
    assert_same_matrix(model, average)


def test_an_average_of_different_tables(device):
    (proj, matrix), (other, _) = (make("tables", 300, 200, 3, device, seed) for seed in (1, 2))
    with pytest.raises(ValueError, match="not exact integers"):
        proj.rand_indices.copy_(blend(proj.rand_indices, other.rand_indices))
    x = integers(2, 300, device=device)
    matrix.project(x).check(proj(x))


def test_a_write_past_the_guard_is_not_saved_or_moved():
    proj = SJLTProjection(30, 8, device="cpu")
    proj.sizes_and_seed.numpy()[-1] += 1
    for use in (lambda: proj.to("meta"), lambda: proj.load_state_dict(proj.state_dict())):
        with pytest.raises((ValueError, RuntimeError), match="fails its checksum"):
            use()


@pytest.mark.parametrize("seed", [0, 2**63, 2**60 + 2**50, 2**64 - 1, 20240102])
def test_a_round_or_neighbouring_seed_loads_as_it_is(device, seed):
    proj = SJLTProjection(30, 8, device=device, seed=seed - 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        proj.load_state_dict(SJLTProjection(30, 8, seed=seed).state_dict())
    assert proj.seed == seed


@pytest.mark.parametrize("options", [{}, {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()}])
def test_different_matrices_cannot_be_averaged(device, options):
    first, second = (SJLTProjection(300, 200, device=device) for _ in range(2))
    average = swa_utils.AveragedModel(first, use_buffers=True, **options)
    average.update_parameters(first)
    with pytest.raises(ValueError, match="Only copies of one matrix can be averaged"):
        average.update_parameters(second)
    assert average.module.seed == first.seed
    with pytest.raises(RuntimeError, match="Only copies of one matrix can be averaged"):
        second.load_state_dict({"sizes_and_seed": first.sizes_and_seed.float()})


def test_what_is_saved_holds_plain_tensors(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    assert all(type(each) is torch.Tensor for each in torch.load(file, weights_only=True).values())
