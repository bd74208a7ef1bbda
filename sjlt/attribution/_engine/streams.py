"""Keeps a consumer's work on one CUDA stream for each device."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sjlt.attribution._torch_private import current_stream_handle


class HomeStreams:
    """A node's backward pass runs on the stream of its forward pass, which may be a side stream."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._streams = {
            device.index: torch.cuda.current_stream(device)
            for device in devices
            if device.type == "cuda"
        }

    def run(self, work: Callable[[], None], tensors: list[Tensor]) -> None:
        """`work` reads the tensors, now or later. The first one's device is that of the node."""
        if not tensors[0].is_cuda:
            work()
            return
        device = tensors[0].get_device()
        if device not in self._streams:  # it holds no parameter
            self._streams[device] = torch.cuda.default_stream(device)
        home = self._streams[device]
        if current_stream_handle(device) == home.cuda_stream:
            work()
            return
        current = torch.cuda.current_stream(device)
        home.wait_stream(current)
        for tensor in tensors:
            if tensor.is_cuda and tensor.layout == torch.strided:
                tensor.record_stream(home)  # or its memory might be reused too early
        with torch.cuda.stream(home):
            work()
        current.wait_stream(home)  # the pass may go on to overwrite them
