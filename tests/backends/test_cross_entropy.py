"""The fused cross-entropy against its definition in float64."""

import subprocess
import sys

import pytest
import torch
from reference import Expected
from support import needs_cuda, normal, peak_bytes
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

from sjlt import _C
from sjlt._core.cross_entropy import IGNORED, cross_entropies


def inputs(classes, dtype=torch.float64, device="cpu", rows=(3, 5)):
    logits = (4 * normal(*rows, classes)).to(device, dtype)
    labels = torch.randint(classes, rows, device=device)
    labels[0, 0], labels[0, 1], labels[1, 1] = 0, classes - 1, IGNORED
    return logits, labels


def both_passes(logits, labels, weights, function=cross_entropies):
    logits = logits.detach().requires_grad_()
    losses = function(logits, labels)
    return losses.detach(), torch.autograd.grad(losses, logits, weights.to(losses))[0]


def defined(logits, labels):
    return -logits.log_softmax(2).gather(2, labels.clamp_min(0)[..., None])[..., 0] * (labels >= 0)


def check(logits, labels):
    weights = normal(*labels.shape)
    before = logits.clone()
    losses, gradients = both_passes(logits, labels, weights)
    assert losses.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert gradients.dtype == logits.dtype
    assert logits.equal(before)
    exact = logits.cpu().double()
    wanted_losses, wanted_gradients = both_passes(exact, labels.cpu(), weights, defined)
    # No sum here or in the reference is deeper than this. A probability's relative error is the
    # absolute one of its logarithm, which takes a few roundings.
    info = torch.finfo(losses.dtype)
    depth = 32 + logits.shape[2] / 512
    Expected(wanted_losses, info.eps * (depth + 2 * wanted_losses)).check(losses)
    logs = exact.log_softmax(2).clamp_min(-1000)
    slack = info.eps * (logs.exp() * (depth - 4 * logs) * weights.abs()[..., None])
    slack += info.eps * wanted_gradients.abs() + 8 * info.tiny
    Expected(wanted_gradients, slack).check(gradients)
    assert not gradients[labels == IGNORED].any()
    return losses, gradients


@pytest.mark.parametrize("classes", [1, 2, 7, 16, 33, 300, 1031, 8200, 50_257])
def test_any_vocabulary(device, dtype, classes):
    check(*inputs(classes, dtype, device))


def test_a_large_vocabulary_and_many_rows(device):
    check(*inputs(262_144, torch.bfloat16, device, rows=(2, 2)))
    check(*inputs(5, torch.bfloat16, device, rows=(3, 1001)))


@pytest.mark.parametrize("classes", [40, 8203])
@pytest.mark.parametrize(
    "view",
    [
        lambda space, classes: space[:3, 3:8, :classes],
        lambda space, classes: space[:3, :5, 1 : classes + 1],
        lambda space, classes: space[:5, :3, :classes].transpose(0, 1),
        lambda space, classes: space[:3, :5, : 2 * classes : 2],
    ],
    ids=["later tokens", "unaligned", "tokens first", "strided classes"],
)
def test_any_strides(device, dtype, classes, view):
    logits, labels = inputs(classes, dtype, device)
    space = logits.new_full((5, 8, 2 * classes + 1), torch.nan)
    check(view(space, classes).copy_(logits), labels.T.contiguous().T)
    check(logits[:1].expand_as(logits), labels)


@pytest.mark.parametrize("classes", [50, 8203])
def test_extreme_logits(device, dtype, classes):
    logits, labels = inputs(classes, dtype, device)
    labels[2] = classes - 2
    logits[2, 0, :-3] = -torch.inf
    logits[2, 1, :-3] = torch.finfo(dtype).min
    logits[2, 2] = torch.finfo(dtype).min
    logits[2, 3] += 30_000
    logits[2, 4] *= 100
    gradients = check(logits, labels)[1]
    assert not gradients[2, :2, :-3].any()


@pytest.mark.parametrize("classes", [50, 8203])
def test_rows_that_are_not_finite(device, dtype, classes):
    logits, labels = inputs(classes, dtype, device)
    labels[2] = 3
    logits[1, 1] = torch.nan  # ignored
    logits[2, 0, -1] = logits[2, 1, 20] = torch.nan
    logits[2, 2, 9] = torch.inf
    logits[2, 3] = logits[2, 4, 3] = -torch.inf
    weights = torch.ones(3, 5)
    weights[1, 1] = torch.nan

    def transformed(logits, labels):
        return torch.vmap(cross_entropies, (0, None))(logits[None], labels)[0]

    for function in (cross_entropies, transformed):
        losses, gradients = both_passes(logits, labels, weights, function)
        assert losses[:2].isfinite().all()
        assert gradients[:2].isfinite().all()
        assert losses[1, 1] == 0
        assert not gradients[1, 1].any()
        assert losses[2, :4].isnan().all()
        assert gradients[2, :4].isnan().all()
        assert losses[2, 4] == torch.inf
        assert gradients[2, 4, 3] == -1


@pytest.mark.usefixtures("restore_threads", "restore_instruction_set")
@pytest.mark.parametrize("name", _C._instruction_sets())
def test_any_instruction_set_and_threads(name, dtype):
    _C._use_instruction_set(name)
    logits, labels = inputs(9001, dtype)
    logits[0, 0, 5:700] = -torch.inf
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        results.append(check(logits, labels))
    assert all(map(torch.equal, *results))


def test_a_second_pass_repeats_the_first_and_autocast_changes_nothing(device, dtype):
    logits, labels = inputs(8203, dtype, device)
    weights = normal(3, 5)
    losses, gradients = both_passes(logits, labels, weights)
    with torch.autocast(device.type, torch.bfloat16):
        again = cross_entropies(logits.requires_grad_(), labels)
        assert again.equal(losses)
        for _ in range(2):
            (found,) = torch.autograd.grad(again, logits, weights.to(again), retain_graph=True)
            assert found.equal(gradients)


def test_it_makes_no_copy_of_the_logits(device):
    logits, labels = inputs(4001, torch.bfloat16, device, rows=(4, 40))
    later, labels, weights = logits[:, 8:], labels[:, 8:], normal(4, 32, device=device)
    assert peak_bytes(lambda: both_passes(later, labels, weights), device) < 1.05 * later.nbytes


@pytest.mark.parametrize("label", [-1, 7, 2**40])
def test_a_label_out_of_range(label):
    logits, labels = inputs(7)
    labels[2, 3] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        cross_entropies(logits, labels)


@needs_cuda
def test_a_label_out_of_range_stops_the_gpu():
    code = (
        "import torch; from sjlt._core.cross_entropy import cross_entropies;"
        "print(cross_entropies(torch.ones(1, 2, 7).cuda(), torch.tensor([[0, 7]]).cuda()))"
    )
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert child.returncode != 0
    assert "a label is out of range" in child.stdout + child.stderr


def test_all_kinds_of_derivative(device):
    logits, labels = inputs(4, device=device, rows=(2, 3))
    logits.requires_grad_()

    def losses(logits):
        return cross_entropies(logits, labels)

    def reference(logits):
        return defined(logits, labels)

    assert gradcheck(losses, logits, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(losses, logits, check_fwd_over_rev=True, check_batched_grad=True)
    for transform in (torch.func.jacrev, torch.func.jacfwd, torch.func.hessian):
        torch.testing.assert_close(transform(losses)(logits), transform(reference)(logits))

    # A graph that was built outside a transform, with a backward pass inside one.
    weights = normal(5, 2, 3, dtype=torch.float64, device=device)
    results = []
    for outputs in (losses(logits), reference(logits)):

        def backward(weights, outputs=outputs):
            return torch.autograd.grad(outputs, logits, weights, retain_graph=True)[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(backward(forward_ad.make_dual(*weights[:2]))).tangent
        with_graph = torch.autograd.grad(outputs, logits, weights[0], create_graph=True)[0]
        results.append((torch.vmap(backward)(weights), tangent, with_graph))
    torch.testing.assert_close(*results)


def test_compiled_and_traced(device):
    logits, labels = inputs(11, torch.float32, device)
    weights = normal(3, 5, device=device)
    expected = both_passes(logits, labels, weights, defined)
    torch.compiler.reset()
    compiled = torch.compile(cross_entropies, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(both_passes(logits, labels, weights, compiled), expected)
    for mode in ("real", "fake"):
        trace = make_fx(lambda *given: both_passes(*given), tracing_mode=mode)
        traced = trace(*inputs(11, torch.float32, device), torch.ones_like(weights))
        torch.testing.assert_close(traced(logits, labels, weights), expected)


def test_the_operators_agree_with_their_rules_for_tracing(device):
    logits, labels = inputs(11, torch.bfloat16, device)
    losses, normalisers = torch.ops.sjlt.cross_entropies(logits, labels)
    checks = "test_schema", "test_faketensor"
    torch.library.opcheck(torch.ops.sjlt.cross_entropies, (logits, labels), test_utils=checks)
    arguments = logits, labels, normalisers, losses
    torch.library.opcheck(torch.ops.sjlt.cross_entropy_gradients, arguments, test_utils=checks)


@pytest.mark.parametrize(("shape", "place"), [((0, 5), "cpu"), ((3, 0), "cpu"), ((3, 5), "meta")])
def test_without_a_kernel(shape, place):
    logits = torch.ones(*shape, 7, dtype=torch.bfloat16, device=place)
    labels = torch.ones(shape, dtype=torch.int64, device=place)
    losses, gradients = both_passes(logits, labels, torch.ones(shape))
    assert (losses.shape, losses.dtype, gradients.shape) == (shape, torch.float32, logits.shape)
