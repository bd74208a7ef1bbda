"""The processes of torch.distributed, or this process alone."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

# One process may finish its share long before another. A dead one is noticed without this wait.
TIMEOUT = datetime.timedelta(days=7)

T = TypeVar("T")


class Ranks:
    """Talks over a gloo group of its own, so that it waits for no GPU and no NCCL watchdog."""

    def __init__(self) -> None:
        self._group: Any = None
        self.rank = 0
        self.count = 1
        if distributed.is_available() and distributed.is_initialized():
            self._group = distributed.new_group(backend="gloo", timeout=TIMEOUT)
            self.rank = distributed.get_rank()
            self.count = distributed.get_world_size()

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *error: object) -> None:
        """Closes the connections, which fails any process that still waits for this one."""
        group = self._group
        self._group = None
        if group is not None:
            # Let the group's thread free its tensors first. That needs the GIL, which PyTorch 2.6
            # holds while it frees the group.
            time.sleep(0.05)
            distributed.destroy_process_group(group)

    def each(self, work: Callable[[], T]) -> list[T]:
        """The results of all ranks. If `work` fails on one, it fails on all."""
        try:
            result = work()
        except Exception as error:
            kind = ValueError if isinstance(error, ValueError) else RuntimeError
            self._gather((None, kind(f"on rank {self.rank}: {error}")))
            raise
        outcomes = self._gather((result, None))
        for _, failure in outcomes:
            if failure:
                raise failure
        return [value for value, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result or its error."""
        result: Any = self.each(work if self.rank == 0 else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    def gather(self, tensor: Tensor | None) -> list[Tensor]:
        """Rank 0 gets the tensor of each rank that has one, and the others get nothing."""
        tensors = [tensor] * self.count
        if self._group is not None:
            own = None if tensor is None else tensor.cpu()
            with _reporting_dead_peer():
                distributed.gather_object(own, None if self.rank else tensors, 0, self._group)
        return [] if self.rank else [each for each in tensors if each is not None]

    def exchange(self, number: int) -> list[int]:
        """Each rank's number."""
        numbers = torch.empty(self.count, dtype=torch.int64, device="cpu")
        with _reporting_dead_peer():
            distributed.all_gather_into_tensor(numbers, numbers.new_tensor([number]), self._group)
        return numbers.tolist()

    def wait_for_all(self) -> None:
        if self._group is not None:
            with _reporting_dead_peer():
                distributed.monitored_barrier(self._group, TIMEOUT)

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self._group is not None:
            with _reporting_dead_peer():
                distributed.all_gather_object(values, value, self._group)
        return values


@contextlib.contextmanager
def _reporting_dead_peer() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"another process of this job has failed or was killed: {error}"
        ) from None  # that traceback would keep the connections open
