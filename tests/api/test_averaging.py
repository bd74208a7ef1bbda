"""Averages of weights keep a module's matrix, although they compute with its integers."""

import copy
import io
import warnings

import pytest
import torch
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
    "foreach": lambda target, value: torch._foreach_copy_([target.detach()], [value]),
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


def test_an_average_that_was_cast_back_to_integers(device):
    proj = SJLTProjection(300, 200, 3, device=device)
    seed = proj.seed
    state = {key: value.float().long() for key, value in proj.state_dict().items()}
    proj.load_state_dict(state)
    proj.sizes_and_seed.copy_(state["sizes_and_seed"])
    proj.sizes_and_seed = state["sizes_and_seed"]
    assert proj.seed == seed
    with pytest.warns(UserWarning, match="seems to have been rounded to float32"):
        SJLTProjection(300, 200, 3, device=device).load_state_dict(state)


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
