"""Names the layer that a use of a parameter belongs to."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

# torch.nn.utils.parametrize moves a layer's parameters into such a module.
PARAMETRIZED = re.compile(r"(^|\.)parametrizations\.[^.]+$")


class LayerNames:
    """A parameter's layer is the module that holds it. Of several, the one that is running."""

    def __init__(
        self, model: nn.Module, parameters: list[Tensor], unwrapped: Callable[[str], str]
    ) -> None:
        self._unwrapped = unwrapped
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._running: Counter[nn.Module] = Counter()
        indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._holders: list[list[str]] = [[] for _ in parameters]
        self._attributes: dict[int, str] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            index = indices.get(id(parameter))
            if index is not None:
                holder = PARAMETRIZED.sub("", name.rpartition(".")[0])
                self._holders[index].append(holder)
                self._attributes.setdefault(index, name.removeprefix(holder).lstrip("."))

    def of_use(self, index: int) -> str:
        holders = self._holders[index]
        holder = holders[0] if len(holders) == 1 else max(holders, key=self._nearness)
        return self._without_wrappers(holder)

    def of_layer(self, index: int) -> str:
        return self._without_wrappers(self._holders[index][0])

    def of_parameter(self, layer: str, index: int) -> str:
        return f"{layer}.{self._attributes[index]}".lstrip(".")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Hooks take time, so only the modules that lead to a tied parameter get them."""
        tied = {name for holders in self._holders if len(holders) > 1 for name in holders}
        modules = {module for name in tied for module in self._path(name)}
        with contextlib.ExitStack() as stack:
            for module in modules:
                if not isinstance(module, ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(self._enter))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            yield

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._running[module] += 1

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._running[module] -= 1

    def _nearness(self, holder: str) -> tuple[bool, int]:
        """One module may have several names. Then it counts which of its parents are running."""
        is_running = [self._running[module] > 0 for module in self._path(holder)]
        return self._running[self._modules[holder]] > 0, sum(is_running)

    def _path(self, name: str) -> list[nn.Module]:
        parts = name.split(".")
        return [self._modules[".".join(parts[: end + 1])] for end in range(len(parts))]

    def _without_wrappers(self, module_name: str) -> str:
        # `unwrapped` takes the name of a tensor.
        return self._unwrapped(f"{module_name}.x".lstrip(".")).rpartition(".")[0]
