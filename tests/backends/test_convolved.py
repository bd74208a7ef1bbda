"""Each sample's gradient of a convolution's weight, against autograd in float64."""

import pytest
import torch
from reference import Matrix
from support import needs_cuda, normal

from sjlt._core import matrix as core
from sjlt._core.tokens import SketchSum
from sjlt.attribution._job.comparison import TF32_SHIFT
from sjlt.attribution._methods.gradients import Convolved, Selection

# Channels in and out, groups, the image's size, and the kernel, stride, padding and dilation.
CASES = {
    "3 × 3": (16, 24, 1, (7, 9), (3, 3), (1, 1), (1, 1), (1, 1)),
    "many channels": (136, 70, 1, (4, 5), (3, 3), (2, 1), (1, 1), (1, 1)),
    "a stem": (3, 8, 1, (17, 14), (7, 7), (2, 2), (3, 3), (1, 1)),
    "pixels": (24, 16, 1, (7, 7), (1, 1), (1, 1), (0, 0), (1, 1)),
    "odd pixels": (5, 3, 1, (3, 3), (1, 1), (1, 1), (0, 0), (1, 1)),
    "a shortcut": (8, 16, 1, (9, 8), (1, 1), (2, 2), (0, 0), (1, 1)),
    "patches": (3, 10, 1, (12, 8), (4, 4), (4, 4), (0, 0), (1, 1)),
    "one position": (16, 8, 1, (1, 1), (3, 3), (1, 1), (1, 1), (1, 1)),
    "three positions": (3, 8, 1, (1, 3), (3, 3), (1, 1), (1, 1), (1, 1)),
    "wide margins": (8, 2, 1, (2, 3), (2, 2), (1, 1), (4, 3), (1, 2)),
    "25 taps": (8, 4, 1, (6, 7), (5, 5), (1, 2), (2, 2), (1, 1)),
    "36 taps": (16, 4, 1, (8, 7), (6, 6), (1, 1), (2, 2), (1, 1)),
    "groups": (30, 9, 3, (6, 5), (3, 2), (1, 1), (1, 0), (2, 1)),
    "grouped pixels": (32, 8, 2, (3, 5), (1, 1), (1, 1), (0, 0), (1, 1)),
    "1-D": (8, 5, 1, (41,), (5,), (2,), (3,), (2,)),
    "3-D": (8, 3, 1, (4, 5, 3), (3, 2, 3), (1, 2, 1), (1, 0, 1), (1, 1, 1)),
    "depthwise 7 × 7": (70, 70, 70, (9, 19), (7, 7), (1, 1), (3, 3), (1, 1)),
    "depthwise 3 × 3": (70, 70, 70, (8, 8), (3, 3), (1, 1), (1, 1), (1, 1)),
    "depthwise with strides": (6, 6, 6, (12, 21), (5, 3), (2, 2), (0, 1), (1, 1)),
    "depthwise with gaps": (6, 6, 6, (7, 30), (2, 9), (1, 3), (2, 4), (3, 2)),
    "depthwise 1-D": (70, 70, 70, (70,), (31,), (1,), (15,), (1,)),
    "depthwise with an unused end": (2, 2, 2, (5,), (2,), (2,), (0,), (1,)),
    "depthwise and odd": (5, 5, 5, (5, 4), (3, 3), (1, 1), (1, 1), (1, 1)),
}
SAMPLES = 5


def signs(*shape):
    """Their sums over up to 256 positions are exact in any dtype."""
    return torch.randint(-1, 2, shape).double()


def make(case, images, draw=signs):
    """The input, the output's gradient and the weight's gradients, for each sample."""
    inputs, outputs, groups, size, kernel, *geometry = CASES[case]
    x = draw(SAMPLES * images, inputs, *size).double()
    weight = torch.zeros(outputs, inputs // groups, *kernel, dtype=x.dtype, requires_grad=True)
    y = getattr(torch, f"conv{len(size)}d")(x, weight, None, *geometry, groups)
    delta = draw(*y.shape).double().unflatten(0, (SAMPLES, images))
    pairs = zip(y.split(images), delta, strict=True)
    gradients = [
        torch.autograd.grad(own, weight, each, retain_graph=True)[0] for own, each in pairs
    ]
    return x.unflatten(0, (SAMPLES, images)), delta, torch.stack(gradients).flatten(1)


def channels_last(tensor):
    return tensor.movedim(2, -1).contiguous().movedim(-1, 2)


def among_nans(tensor):
    space = tensor.new_full([size + 2 for size in tensor.shape], torch.nan)
    return space[(slice(1, -1),) * tensor.dim()].copy_(tensor)


LAYOUTS = [
    (torch.clone, torch.clone),
    (channels_last, channels_last),
    (channels_last, torch.clone),
    (among_nans, channels_last),
]


def convolved(case, x, delta, max_bytes=2**24, allows_tf32=False):
    _, _, groups, _, *geometry = CASES[case]
    return Convolved(x, delta, *geometry, groups, max_bytes, allows_tf32)


@pytest.mark.parametrize("images", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_gradients_of_signs_are_exact(device, dtype, case, images):
    x, delta, expected = make(case, images)
    sketches = Matrix.seeded(expected.shape[1], 300, 1, 7, 99).project(expected).value
    positions = torch.arange(0, expected.shape[1], 7)
    selection = Selection(positions.to(device), expected.shape[1] // delta.shape[2])
    for number, (of_x, of_delta) in enumerate(LAYOUTS):
        pair = of_x(x.to(device, dtype)), of_delta(delta.to(device, dtype))
        for max_bytes in (1, 20_000, 2**24):
            allows_tf32 = (number + max_bytes) % 3 > 0
            gradient = convolved(case, *pair, max_bytes, allows_tf32)
            total = SketchSum(2**25, is_simple=False)
            gradient.project(core.Matrix(300, 1, 7, offset=99), total, 2)
            note = number, max_bytes
            assert total.result().cpu().double().equal(2 * sketches), note
            assert gradient.dense().flatten(1).cpu().double().equal(expected), note
        assert gradient.entries(selection).cpu().double().equal(expected[:, positions]), number


@pytest.mark.parametrize("case", ["depthwise with an unused end", "a shortcut"])
def test_a_nan_that_the_strides_leave_out(device, dtype, case):
    x, delta, expected = make(case, 1)
    x[..., -1] = torch.nan
    gradient = convolved(case, x.to(device, dtype), delta.to(device, dtype))
    assert gradient.dense().flatten(1).cpu().double().equal(expected)


@needs_cuda
@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_tf32_only_where_it_is_allowed(layout):
    x, delta, expected = make("many channels", 2, normal)
    pair = layout(x.float().cuda()), layout(delta.float().cuda())
    matrix = Matrix.seeded(expected.shape[1], 64, 1, 7)
    errors = {}
    for allows_tf32 in (False, True):
        total = SketchSum(2**25, is_simple=False)
        gradient = convolved("many channels", *pair, allows_tf32=allows_tf32)
        gradient.project(core.Matrix(64, 1, 7), total, 1)
        wanted = matrix.project(expected).value
        error = total.result().cpu() - wanted
        errors[allows_tf32] = float(error.norm() / wanted.norm())
        # Stores that were written without TF32 must still resume.
        assert abs((error * wanted).sum() / wanted.square().sum()) < TF32_SHIFT
    assert errors[False] < 16 * torch.finfo(torch.float32).eps
    assert errors[True] < 2**-9  # each of the two factors keeps ten bits
    assert not torch.backends.cuda.matmul.allow_tf32


def test_tensors_of_another_convolution_are_refused():
    x, delta, _ = make("groups", 1)
    for pair in [(x, delta[:2]), (x[:, :, 1:], delta), (x, delta.float()), (x[..., 0], delta)]:
        with pytest.raises(ValueError, match="do not belong to this convolution"):
            convolved("groups", *pair).dense()
