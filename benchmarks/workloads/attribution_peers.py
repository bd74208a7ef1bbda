"""bergson 2.5.1 and dattri-llm 0.1.0, set up to sketch the linear layers of a Llama's blocks.

Each is a context that gives a step: one forward and backward pass, whose sketches stay on the GPU.
Each layer is projected to SIDE × SIDE, and no layer gets an ordinary weight gradient.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

SIDE = 64
ADAPTERS = "lora_A.default", "lora_B.default"

Step = Callable[[Tensor], object]


def block_linears(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules()
    return {
        name: each for name, each in modules if isinstance(each, nn.Linear) and "layers." in name
    }


@contextlib.contextmanager
def training_only(model: nn.Module, *modules: nn.Module) -> Iterator[None]:
    model.requires_grad_(False)
    for module in modules:
        module.requires_grad_(True)
    try:
        yield
    finally:
        model.requires_grad_(True)
        model.zero_grad()


@contextlib.contextmanager
def bergson(
    model: Any, loss: Callable[[Tensor], Tensor], only_adapters: bool = False, side: int = SIDE
) -> Iterator[Step]:
    """As `bergson build` runs it, without its wait for the GPU after each batch."""
    from bergson import GradientCollector, GradientProcessor, IndexConfig

    adapters = {name for name, _ in model.base_model.named_modules() if name.endswith(ADAPTERS)}
    with training_only(model, model.get_input_embeddings()):
        collector = GradientCollector(
            model=model.base_model,
            cfg=IndexConfig(run_path="unused", projection_dim=side),
            processor=GradientProcessor(projection_dim=side, projection_type="rademacher"),
            data=[None],
            skip_index=True,
            target_modules=adapters if only_adapters else None,
        )

        def step(ids: Tensor) -> object:
            with collector.with_batch(None):
                loss(ids).sum().backward()
                model.zero_grad()
            sketches = dict(collector.mod_grads)
            collector.mod_grads.clear()
            return sketches

        yield step
        collector.__exit__(None, None, None)


@contextlib.contextmanager
def dattri_llm(model: Any, loss: Callable[[Tensor], Tensor]) -> Iterator[Step]:
    """LoGra, with the projection settings of its own benchmark."""
    from dattri_llm import HookManager, HookManagerConfig
    from dattri_llm.gradient.callbacks import CaptureCallback

    projection = {"style": "logra", "proj_dim": SIDE, "proj_type": "rademacher", "proj_seed": 0}
    config = HookManagerConfig(
        hook_types=dict.fromkeys(block_linears(model), "linear_io"),
        projection_kwargs={"__default__": projection | {"proj_max_batch_size": 32}},
        capture_style="materialized",
        include_frozen=True,
    )
    capture = CaptureCallback()

    def step(ids: Tensor) -> object:
        loss(ids).sum().backward()
        model.zero_grad()
        return capture.record.gradient.data

    with training_only(model, model.get_input_embeddings()):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*have no trainable parameter")
            manager = HookManager(model, config=config, callbacks=[capture])
        with manager.collect(deregister_on_exit=True):
            yield step


PEERS = {"bergson": bergson, "dattri_llm": dattri_llm}
