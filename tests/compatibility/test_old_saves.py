"""What was saved before seeds had a checksum gets one, however it is loaded."""

import copy

import pytest
import safetensors.torch
import torch
from test_format1 import FOLDER, MODULES, SAVED, applied

import sjlt


def saved(name):
    state = safetensors.torch.load_file(FOLDER / f"{name}.safetensors")
    return torch.load(FOLDER / f"{name}.pt", weights_only=False), state


def assert_is_saved(name, module):
    assert applied(name, module, SAVED["x"]).cpu().equal(SAVED[name])


@pytest.mark.parametrize("name", MODULES)
def test_a_pickle_and_a_state_give_one_checksum(device, name):
    (pickled, state), loaded = saved(name), MODULES[name]().to(device)
    loaded.load_state_dict(state)
    assert next(pickled.buffers())[0] == next(loaded.buffers())[0].cpu() > 2**53


@pytest.mark.parametrize("name", ["seeded", "grass", "factgrass"])
def test_a_loader_that_copies_into_the_buffers(device, name):
    (_, state), module = saved(name), MODULES[name]().to(device)
    for key, buffer in module.named_buffers():
        buffer.copy_(state[key])
    assert_is_saved(name, module)


@pytest.mark.parametrize("name", MODULES)
def test_an_average_of_old_states(device, name):
    module, state = saved(name)
    module.to(device).load_state_dict({key: 0.3 * each + 0.7 * each for key, each in state.items()})
    assert_is_saved(name, module)


def test_an_old_seed_that_was_rounded_is_never_taken(device):
    proj, other = (sjlt.SJLTProjection(30, 8, device=device) for _ in range(2))
    seed = proj.seed
    state = {"sizes_and_seed": torch.tensor([1, 30, 8, 1, proj.sizes_and_seed[-1]]).float().long()}
    proj.load_state_dict(state)
    assert proj.seed == seed
    with pytest.raises(RuntimeError, match="averaged, rounded or edited"):
        other.load_state_dict(state)


def test_floats_cannot_tell_an_old_seed_from_its_neighbour(device):
    proj = sjlt.SJLTProjection(30, 8, device=device, seed=20240105)
    with pytest.raises(RuntimeError, match="must be an int64 vector"):
        proj.load_state_dict({"sizes_and_seed": torch.tensor([1.0, 30, 8, 1, 20240104])})


def test_a_factor_that_release_0_2_ignored(device):
    proj = sjlt.SJLTProjection(30, 8, 4, device=device)
    vars(proj)["normalization_factor"] = 3
    assert copy.deepcopy(proj).to_dense().abs().max() == 0.5
