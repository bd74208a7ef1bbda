"""Rewinds the global random generators of Python, NumPy and PyTorch."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch


class RandomState:
    """Where the generators are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._generators = [torch.default_generator]
        for device in devices:
            if device.type == "cuda":
                self._generators.append(torch.cuda.default_generators[device.index])
        self._torch_states = [generator.get_state() for generator in self._generators]
        self._python_state = random.getstate()
        self._numpy_state: Any = numpy.random.get_state()

    def rewind(self) -> None:
        for generator, state in zip(self._generators, self._torch_states, strict=True):
            generator.set_state(state)
        random.setstate(self._python_state)
        numpy.random.set_state(self._numpy_state)

    def has_drawn(self) -> bool:
        if self.has_torch_drawn() or random.getstate() != self._python_state:
            return True
        numpy_state: Any = numpy.random.get_state()
        pairs = zip(numpy_state, self._numpy_state, strict=True)
        return not all(numpy.array_equal(now, before) for now, before in pairs)

    def has_torch_drawn(self) -> bool:
        pairs = zip(self._generators, self._torch_states, strict=True)
        return not all(torch.equal(generator.get_state(), state) for generator, state in pairs)


@contextlib.contextmanager
def preserved_randomness(devices: Iterable[torch.device]) -> Iterator[None]:
    state = RandomState(devices)
    try:
        yield
    finally:
        state.rewind()
