"""Batches whose rows must be measured, and code that hides what it does to them."""

import families
import pytest
import torch
from support import normal, peak_bytes
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from truth import (
    METHODS,
    LearntPower,
    assert_rows_close,
    collected,
    entry_by_entry,
    expected_sketch,
    make_sketcher,
    needs,
    path,
    sketched,
)

from sjlt.attribution import next_token_losses

both_ways = pytest.mark.parametrize("way", [sketched, collected])


def network(device, dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, False)).to(device, dtype)


def rows(device, *shape, dtype=torch.float64):
    return normal(*shape, 4, dtype=dtype, device=device)


def check(way, model, loss, *batches, slow=None, dtype=torch.float64, method="exact"):
    expected = expected_sketch(model, entry_by_entry(model, loss, *batches), method)
    with path(slow):
        assert_rows_close(way(model, loss, *batches, method=method), expected, dtype)


def graph_losses(model, samples):
    def losses(batch):
        nodes = model(batch[0]).sin().sum(1)
        return nodes.new_zeros(samples).scatter_add(0, batch[1], nodes)  # index_add is traced

    return losses


@both_ways
@pytest.mark.parametrize("samples", [2, 65, 300])
def test_any_number_of_samples_in_any_dtype(device, dtype, samples, way):
    model = network(device, dtype)
    owners = torch.randperm(3 * samples, device=device) % samples
    batch = rows(device, len(owners), dtype=dtype), owners
    check(way, model, graph_losses(model, samples), batch, dtype=dtype)


@pytest.mark.parametrize("method", METHODS)
def test_one_sample_far_larger_than_the_rest_and_one_with_no_rows(device, method):
    model, owners = network(device), torch.tensor([0, 1, 2, 4, 5, 7] + [6] * 70, device=device)
    check(sketched, model, graph_losses(model, 8), (rows(device, 76), owners), method=method)


def test_memory_follows_the_rows_and_not_the_largest_sample(device):
    model = nn.Linear(64, 64).to(device)
    owners = torch.arange(20_000, device=device).clamp(max=499)
    job = model, graph_losses(model, 500), (normal(20_000, 64, device=device), owners)
    sketched(*job)
    assert peak_bytes(lambda: sketched(*job), device) < 200e6  # padded, it would take 5 GB


@both_ways
def test_llava_with_a_varying_number_of_images(device, way):
    transformers = needs("transformers")
    sizes = {key: each for key, each in families.SIZES.items() if "_position" not in key}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=4, patch_size=4),
        text_config=transformers.LlamaConfig(**sizes),
        image_token_index=1,
    )
    model = transformers.LlavaForConditionalGeneration(config).to(device, torch.float64).eval()
    for name, parameter in model.named_parameters():
        nn.init.normal_(parameter, std=0.4).requires_grad_("projector" in name)

    def batch(counts):
        ids = torch.randint(3, families.WORDS, (4, 6))
        ids[torch.arange(6) < torch.tensor(counts)[:, None]] = 1
        return ids.to(device), normal(sum(counts), 3, 4, 4, dtype=torch.float64, device=device)

    def losses(batch):
        return next_token_losses(model(*batch, use_cache=False).logits, batch[0])

    check(way, model, losses, batch([1, 1, 1, 1]), batch([2, 0, 1, 1]), dtype=torch.float32)


@both_ways
def test_a_compiled_model_that_sorts_its_samples(device, way):
    torch.compiler.reset()
    model, x = network(device), rows(device, 5)

    def sorting(x):
        order, out = x[:, 0].argsort(), torch.empty_like(x)
        out[order] = model(x[order])
        return out.sin().sum(1)

    ordered = x[x[:, 0].argsort()]
    check(way, model, torch.compile(sorting, backend="aot_eager"), ordered, ordered.flip(0))


def test_a_term_over_pairs_of_unlike_labels(device):
    model, x = network(device), rows(device, 4)

    def losses(batch):
        y, labels = model(batch[0]), batch[1].to(device)
        return y.sin().sum(1) + ((y @ y.T) * (labels != labels[:, None])).sum(1)

    batches = (x, torch.zeros(4)), (x, torch.tensor([0, 1, 0, 1]))
    check(sketched, model, losses, *batches, slow="depends on its batch")
    check(collected, model, losses, batches[0])


def test_shares_of_a_row_that_cancel(device):
    model = network(device)

    def losses(x):
        y = model(x).sum(1)
        return y - y.flip(0)

    check(sketched, model, losses, rows(device, 2), slow="depends on its batch")


def test_a_function_that_hides_its_backward_pass(device):
    model, x = network(device), rows(device, 3)

    class Recomputing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach()
            return model[2](x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                y = model[2](x := ctx.x.detach().requires_grad_())
            with torch._C.DisableTorchFunction():
                y.backward(gradient)
            return x.grad

    gradients = entry_by_entry(model, lambda x: model[2](model[0](x)).sin().sum(1), x)
    with path("hides its backward pass"):
        found = sketched(model, lambda x: Recomputing.apply(model[0](x)).sin().sum(1), x)
    assert_rows_close(found, expected_sketch(model, gradients))


class Overwriting(torch.autograd.Function):
    """A product that writes its gradients over all that it holds, unseen by autograd."""

    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a)
        ctx.b = b.detach()
        return a * b

    @staticmethod
    def backward(ctx, gradient):
        a, b = ctx.saved_tensors[0].data, ctx.b.data
        del ctx.b
        a.mul_(gradient), b.mul_(gradient), gradient.data.zero_()
        return b, a


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("slow", [None, "3.weight"])
def test_a_function_that_writes_over_its_tensors(device, reentrant, slow):
    model, x = network(device), rows(device, 3, 2).requires_grad_()
    model.append(LearntPower().to(device, torch.float64) if slow else nn.Tanh())

    def block(x):
        return model[3](model[2](Overwriting.apply(model[0](x), model[2](x))))

    def losses(x):
        y = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
        return y.sin().sum((1, 2))

    check(sketched, model, lambda _: losses(x), None, None, slow=slow)
    if not slow:
        check(collected, model, losses, x)
        recorded = [each.grad for each in model.parameters()]
        model.zero_grad()
        losses(x).mean().backward()
        torch.testing.assert_close(recorded, [each.grad for each in model.parameters()])


def test_a_function_that_fills_a_gradient_itself(device):
    model = network(device)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ model[2].weight

        @staticmethod
        def backward(ctx, gradient):
            model[2].weight.grad = ctx.saved_tensors[0].T @ gradient
            return gradient @ model[2].weight.T

    job = model, lambda x: Fused.apply(model[0](x)).sin().sum(1), rows(device, 3)
    check(sketched, *job, slow="2.weight")
    assert model[2].weight.grad is None


@pytest.mark.parametrize(
    ("hook", "slow"),
    [(torch.neg, None), (lambda g: g.flip(0), None), (torch.sign, "share rows")],
)
def test_a_hook_on_an_activation(device, hook, slow):
    model = network(device)

    def losses(x):
        hidden = model[:2](x)
        hidden.register_hook(hook)
        return model[2](hidden).sin().sum(1)

    for way in (sketched,) if slow else (sketched, collected):
        check(way, model, losses, rows(device, 4), slow=slow)


def test_a_hook_that_clips_the_gradient_of_one_recorded_sample(device):
    model, x = network(device), rows(device, 1)

    def losses(x):
        hidden = model[:2](x)
        hidden.register_hook(torch.sign)
        return model[2](hidden).sin().sum(1)

    expected = expected_sketch(model, entry_by_entry(model, losses, x))
    with make_sketcher(model) as sketcher:
        (sketcher.record(losses, x) / 8).sum().backward()
        assert_rows_close(sketcher.collect(), expected)


@both_ways
def test_float16_between_layers_in_float32(device, way):
    """As with LoRA on a model in half precision."""
    model = network(device, torch.float32)

    def nodes(x):
        return model[2](model[0](x).half().tanh().float())

    batch = rows(device, 60, dtype=torch.float32), torch.arange(60, device=device) % 30
    check(way, model, graph_losses(nodes, 30), batch, dtype=torch.float16)


@both_ways
def test_pairs_of_which_most_have_no_gradient(device, way):
    model, x = network(device), rows(device, 8)
    margins = torch.tensor([9.0, -9, -9, -9], device=device)

    def losses(x):
        rewards = model(x).sum(1)
        return (rewards[[0, 1, 2, 3]] - rewards[[4, 5, 6, 7]] + margins).relu()

    check(way, model, losses, x)


def test_a_hook_on_a_parameter(device):
    model = network(device)
    job = model, lambda x: model(x).sin().sum(1), rows(device, 3)
    with model[0].weight.register_hook(torch.triu):
        with pytest.raises(RuntimeError, match=r"a gradient hook on 0\.weight"):
            collected(*job)
        model.zero_grad()
        check(sketched, *job, slow="hook on 0.weight")


CHANGES = {
    "data": lambda weight: weight.data.clamp_(-0.2, 0.2),
    "a view of the data": lambda weight: weight.detach()[0].zero_(),
    "new data": lambda weight: setattr(weight, "data", weight.data.sign()),
    "a hook": lambda weight: weight.register_hook(torch.neg),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("is_weight", [False, True])
def test_a_computed_tensor_that_is_changed_unseen(device, name, is_weight):
    model = network(device)

    def losses(x):
        computed = 2 * model[2].weight
        CHANGES[name](computed)
        y = functional.linear(model[0](x), computed) if is_weight else model[0](x) * computed.sin()
        return y.sin().sum((1, 2))

    job = model, losses, rows(device, 3, 4)
    check(sketched, *job, slow="weight")
    with pytest.raises(RuntimeError, match="sketch_dataset"):
        collected(*job)
