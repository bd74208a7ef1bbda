"""The factors that an index gives the layers and their features."""

import pickle

import pytest
import torch
from torch import nn

from sjlt.attribution import Index
from sjlt.attribution._index.folder import Folder


def factors_for(path, model, inputs, loss):
    """By parameter name, each with its parameter's shape."""
    Index.build(
        path, model, inputs, loss, batch_size=16, curvature_rows=8, proj_dim=8, progress=False
    )
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    found = {}
    for (name, parameter), factor in zip(
        trainable.items(), Folder(path).read_factors()[1], strict=True
    ):
        if isinstance(factor, tuple):
            found[name] = torch.outer(*factor).double()
        else:
            found[name] = torch.full(parameter.shape, factor, dtype=torch.float64)
    return found


class Sum(nn.Module):
    """Each layer gets its own columns of the input, and its output has its own scale."""

    def __init__(self, widths, scales):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(width, 4, bias=False) for width in widths])
        self.widths = widths
        self.scales = scales

    def forward(self, x):
        parts = x.to(self.layers[0].weight).split(self.widths, 1)
        terms = zip(self.layers, parts, self.scales, strict=True)
        return sum(scale * layer(part).sum(1) for layer, part, scale in terms)


def test_each_layer_gets_its_share_of_the_norm(tmp_path, device):
    widths, scales = [16, 64, 64, 256, 4096], [1, 30, 0.03, 1, 1]
    model = Sum(widths, scales).to(device)
    factors = factors_for(tmp_path, model, torch.randn(512, sum(widths)), model)
    # Each entry of a layer's gradient has its scale as its standard deviation.
    pairs = zip(factors.values(), scales, strict=True)
    squares = torch.stack([(factor * scale).square().sum() for factor, scale in pairs])
    shares = torch.tensor([0.5, 1, 1, 2, 3], dtype=torch.float64)
    # The smallest layer's norm comes from 32 × 16 squares, so it has a standard error of 6%.
    torch.testing.assert_close(squares / squares[1], shares, rtol=0.25, atol=0)


def test_a_large_feature_is_scaled_down_and_an_unseen_one_not_far_up(tmp_path, device):
    model = Sum([64], [1]).to(device)
    deviations = torch.tensor([0.0, 1.0, 10.0, 1.0]).repeat_interleave(16)
    (factors,) = factors_for(tmp_path, model, torch.randn(512, 64) * deviations, model).values()
    found = factors[0].view(4, 16).mean(1)
    expected = (deviations[::16].double() ** 2 / deviations.square().mean() + 0.2) ** -0.25
    torch.testing.assert_close(found / found[1], expected / expected[1], rtol=0.08, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_with_no_gradient_or_only_noise_are_not_scaled_up(tmp_path, device, dtype):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(6, 50)
            self.down = nn.Linear(6, 3, bias=False)  # a fresh adapter's
            self.up = nn.Linear(3, 50, bias=False)
            self.shift = nn.Linear(6, 1)  # of all logits, which a softmax ignores
            self.unused = nn.Linear(2, 2)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            x = x.to(device, dtype)
            logits = self.base(x) + self.up(self.down(x)) + self.shift(x)
            return -logits.float().log_softmax(1)[:, 0]

    model = Model().to(device, dtype)
    factors = factors_for(tmp_path, model, torch.randn(64, 6), model)
    for name in ("down.weight", "shift.weight", "shift.bias", "unused.weight"):
        assert (factors[name] == 1).all()
    assert (factors["up.weight"] != 1).any()


@pytest.mark.filterwarnings("ignore:.*NaN or an infinity")
def test_samples_that_are_not_finite_are_left_out(tmp_path):
    model = Sum([64, 64], [1, 100])
    inputs = torch.randn(256, 128)
    inputs[::2, 70] = torch.nan  # so that every batch has one
    first, second = factors_for(tmp_path, model, inputs, model).values()
    assert float(first.mean() / second.mean()) == pytest.approx(100, rel=0.15)


def test_the_factors_reach_other_processes_without_copies_of_their_file(tmp_path):
    folder = Folder(tmp_path)
    folder.write_factors("", [(torch.ones(1000).bfloat16(), torch.ones(1000).bfloat16())] * 10)
    size = (tmp_path / "factors.safetensors").stat().st_size
    assert len(pickle.dumps(folder.read_factors())) < 2 * size


def test_a_model_with_no_gradient_at_all(tmp_path):
    model = Sum([4], [0])
    index = Index.build(tmp_path, model, torch.randn(9, 4), model, batch_size=4, progress=False)
    assert not index.scores(torch.randn(2, 4)).any()
