"""For each rule: each row's term of the inner product of a gradient and a direction.

An operation is linear in its weight. So that term is the inner product of the row's delta and what
the operation would give with the direction as its weight. An image has a term for each pixel.
"""

import torch
from torch import Tensor
from torch.nn import functional

from sjlt.attribution._capture import rules
from sjlt.attribution._capture.rows import Rows, Use
from sjlt.attribution._capture.sites import Site
from sjlt.attribution._explaining.directions import Direction
from sjlt.attribution._methods.gradients import Lookup


def of_weight(site: Site, delta: Tensor, saved: list[Tensor], direction: Direction) -> Tensor:
    """`delta` has the direction's dtype, which is at least float32."""
    rule = site.rule
    if isinstance(rule, rules.Embedding):
        gradient = rule.of_weight(Use(Rows(1), len(site.rows), delta, saved))
        assert isinstance(gradient, Lookup)
        ids, columns, _ = direction.shrunk_lookup(gradient)
        return _dot(functional.embedding(ids, direction.shrunk()), columns)

    x = saved[0].to(delta.dtype)
    match rule:
        case rules.Linear(input_dim):
            x = direction.shrink(x, input_dim)
            delta = direction.shrink(delta, 1 - input_dim)
            return _dot(_product(x, direction.shrunk(), input_dim), delta)
        case rules.OneExpert(input_dim, place):
            return _dot(_product(x, direction.matrix(place), input_dim), delta)
        case rules.StackProduct():
            return _of_stack(rule, x, delta, saved[1:], direction)
        case rules.Convolution():
            images = _images(site, delta)
            return _dot(
                _convolved(rule, _images(site, x), direction.whole(), images), images, dim=1
            )
        case rules.Scale():
            return _weighted_rows(site, delta * x, direction)
        case rules.FeatureNorm(function, dims, eps):
            if eps is None:  # then it may depend on the dtype
                x = saved[0]
            normalised = getattr(torch, function)(x, x.shape[-dims:], eps=eps)
            return _weighted_rows(site, delta * normalised, direction)
        case rules.ChannelNorm():
            normalised = _normalised_channels(rule, _images(site, x), saved[1:])
            return _weighted_channels(_images(site, delta) * normalised, direction)
        case rules.ChannelSlopes():
            return _weighted_channels(_images(site, delta * x.clamp(max=0)), direction)
        case rules.SharedSlope():
            terms = (delta * x.clamp(max=0)).reshape(*site.rows, -1)
            return terms.sum(-1) * direction.whole().view(())
    raise NotImplementedError(f"cannot explain the rule {type(rule).__name__}")


def of_bias(site: Site, delta: Tensor, direction: Direction) -> Tensor:
    if isinstance(site.rule, (rules.Convolution, rules.ChannelNorm)):
        return _weighted_channels(_images(site, delta), direction)
    if isinstance(site.rule, rules.Batched):
        return _dot(direction.whole()[site.rule.places(delta), 0], delta.flatten(0, -2))
    return _weighted_rows(site, delta, direction)


def _dot(first: Tensor, second: Tensor, dim: int = -1) -> Tensor:
    return (first * second).sum(dim)


def _product(x: Tensor, matrix: Tensor, input_dim: int) -> Tensor:
    return functional.linear(x, matrix) if input_dim == 1 else x @ matrix


def _of_stack(
    rule: rules.StackProduct, x: Tensor, delta: Tensor, buffers: list[Tensor], direction: Direction
) -> Tensor:
    matrix_of_row = rule.matrix_of_rows(delta, buffers)
    sizes = matrix_of_row.bincount(minlength=rule.matrices + 1).tolist()
    *rows_of_matrices, _unused = matrix_of_row.argsort().split(sizes)
    x = x.flatten(0, -2)
    delta = delta.flatten(0, -2)
    found = delta.new_zeros(len(delta))
    for place, rows in enumerate(rows_of_matrices):
        if len(rows):
            outputs = _product(x[rows], direction.matrix(place), rule.input_dim)
            found[rows] = _dot(outputs, delta[rows])
    return found


def _weighted_rows(site: Site, terms: Tensor, direction: Direction) -> Tensor:
    weights = direction.whole()
    if weights.dim() == 1:
        return terms @ weights
    return terms.reshape(*site.rows, -1) @ weights.reshape(-1)


def _images(site: Site, tensor: Tensor) -> Tensor:
    """(images, channels, pixels...)"""
    leading_dims = len(site.rows)
    return tensor if leading_dims == 1 else tensor.reshape(-1, *tensor.shape[leading_dims:])


def _weighted_channels(images: Tensor, direction: Direction) -> Tensor:
    return _dot(images.movedim(1, -1), direction.whole().reshape(-1))


def _normalised_channels(rule: rules.ChannelNorm, x: Tensor, buffers: list[Tensor]) -> Tensor:
    if not buffers:
        return torch.group_norm(x.contiguous(), rule.groups or x.shape[1], eps=rule.eps)
    mean, variance = (each.to(x.dtype) for each in buffers)
    return functional.batch_norm(x, mean, variance, eps=rule.eps)


def _convolved(rule: rules.Convolution, x: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """The rule gives only the padding at the start. That at the end follows from the output."""
    missing = []
    for dim, size in enumerate(x.shape[2:]):
        reach = rule.dilation[dim] * (rule.kernel[dim] - 1) - 2 * rule.padding[dim]
        if rule.is_transposed:
            output_size = (size - 1) * rule.stride[dim] + reach + 1
        else:
            output_size = (size - reach - 1) // rule.stride[dim] + 1
        missing.append(like.shape[2 + dim] - output_size)
    if not rule.is_transposed and any(missing):  # padding="same", which has no stride
        x = functional.pad(x, [margin for each in reversed(missing) for margin in (0, each)])
        missing = [0] * len(missing)
    geometry = rule.stride, rule.padding, rule.dilation
    return torch.convolution(x, weight, None, *geometry, rule.is_transposed, missing, rule.groups)
