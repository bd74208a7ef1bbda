"""Rewinds the global random generators of Python, NumPy and PyTorch."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator

import numpy
import torch


def random_rewinder(devices: Iterable[torch.device]) -> Callable[[], None]:
    """The function puts the generators back to where they are now."""
    generators = [torch.default_generator]
    for device in devices:
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
    torch_states = [generator.get_state() for generator in generators]
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()

    def rewind() -> None:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)

    return rewind


@contextlib.contextmanager
def preserved_randomness(devices: Iterable[torch.device]) -> Iterator[None]:
    rewind = random_rewinder(devices)
    try:
        yield
    finally:
        rewind()
