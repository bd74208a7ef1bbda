"""Refuses dropout and batch statistics, in a model's modules and in the calls of its loss."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from sjlt.attribution._capture.arguments import Args, Kwargs, name_of
from sjlt.attribution._capture.pure import attention_dropout
from sjlt.attribution._torch_private import BatchNorm

# Stochastic depth calls no function that we could know, but its modules hold a rate.
RATES = ("dropout", "attention_dropout", "drop_prob")
DROPOUTS = {
    getattr(owner, name)
    for owner in (torch, functional)
    for name in dir(owner)
    if "dropout" in name or name in ("rrelu", "lstm", "gru", "rnn_tanh", "rnn_relu")
} | {functional.scaled_dot_product_attention}
BATCH_NORMS = {functional.batch_norm, torch.batch_norm}

MIXES = (
    "{} normalises over the batch, so samples have no gradients of their own: call model.eval() "
    "on every module that the loss runs, and use running statistics"
)
IS_RANDOM = (
    "{} applies dropout, which makes the sketches random: call model.eval() on every module that "
    "the loss runs, and pass training=self.training to a function"
)


def check_batch_norms(modules: dict[str, nn.Module]) -> None:
    for name, norm in modules.items():
        if isinstance(norm, BatchNorm) and (norm.training or norm.running_mean is None):
            raise RuntimeError(MIXES.format(f"the {type(norm).__name__} layer {name}"))


def check_dropouts(modules: dict[str, nn.Module]) -> None:
    for name, module in modules.items():
        if not module.training:
            continue
        rates = [vars(module).get(attribute) for attribute in RATES]
        kind = type(module).__name__
        if "Dropout" in kind or "StochasticDepth" in kind:
            rates.append(vars(module).get("p"))
        if any(isinstance(rate, float) and rate > 0 for rate in rates):
            raise RuntimeError(IS_RANDOM.format(name or "the model"))


def check_batch_norm(func: Any, args: Args, kwargs: Kwargs) -> None:
    """With one row and no running statistics, the call serves to standardise a weight."""
    running_mean = args[1] if func is functional.batch_norm else args[3]
    is_training = args[5] if len(args) > 5 else kwargs.get("training", False)
    if is_training and (len(args[0]) > 1 or running_mean is not None):
        raise RuntimeError(MIXES.format("a call of batch_norm"))


def check_dropout(func: Any, args: Args, kwargs: Kwargs) -> None:
    """All but attention take the rate, and next whether they are training."""
    if func is functional.scaled_dot_product_attention:
        is_live = attention_dropout(args, kwargs) > 0
    else:
        pairs = itertools.pairwise((*args, *kwargs.values()))
        is_live = any(
            type(rate) in (int, float) and rate > 0 and training is True for rate, training in pairs
        )
    if is_live:
        raise RuntimeError(IS_RANDOM.format(f"a call of {name_of(func)}"))
