"""Repeats the step and the sampling as CUDA graphs, and reads their results a little behind, so the GPU never waits."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from qcompile.backend.cuda_graphs import Captured, warm_up

AHEAD = 3  # steps in the GPU's queue; up to two more than were needed run after an end token

Extra = TypeVar("Extra")

_NOTICE: ContextVar[Callable[[tuple[object, ...]], None] | None] = ContextVar("notice", default=None)


class _AlreadyCaptured(Exception):
    """Ends a call of the step before it launches anything."""


def noticed(compiled: Callable[..., Any], *inputs: Any) -> Any:
    """Stands before a compiled graph, where Dynamo's guards have chosen it and the weights have been looked up."""
    if notice := _NOTICE.get():
        notice((compiled, *(each.data_ptr() if isinstance(each, Tensor) else each for each in inputs)))
    return compiled(*inputs)


@dataclass
class StepGraph:
    """A step's CUDA graph. It serves a later call too, if that reaches the same code with the same addresses."""

    reached: tuple[object, ...] = ()
    captured: Captured[Tensor] | None = None

    def _first(self, step: Callable[[], Tensor]) -> list[Tensor]:
        """Runs the step and gives its result, unless the graph can."""
        before, captured, self.reached, self.captured = self.reached, self.captured, (), None

        def notice(reached: tuple[object, ...]) -> None:
            self.reached = reached
            if captured and reached == before:
                raise _AlreadyCaptured

        token = _NOTICE.set(notice)
        try:
            return [warm_up(step)]
        except _AlreadyCaptured:
            self.captured = captured
            return []
        finally:
            _NOTICE.reset(token)

    def repeat(
        self, step: Callable[[], Tensor], device: torch.device, can_replay: Callable[[], bool]
    ) -> Iterator[Tensor]:
        """Gives each step's result, which holds until the next. All else the step must write in place."""
        if device.type == "cuda":
            yield from self._first(step)
            if can_replay():
                self.captured = self.captured or Captured(step, device)
                while True:
                    self.captured.replay()
                    yield self.captured.result
        while True:
            yield step()


def after_each(tensors: Iterator[Tensor], work: Callable[[Tensor], object]) -> Iterator[Tensor]:
    """Does `work` on each. While the very same tensor comes again, as it does from a graph, that is a graph too."""
    last, captured = None, None
    for tensor in tensors:
        if tensor is last and tensor.is_cuda:
            captured = captured or Captured(functools.partial(work, tensor), tensor.device)
            captured.replay()
        else:
            last, captured = tensor, None
            work(tensor)
        yield tensor


def on_host(steps: Iterator[tuple[Tensor, Extra]]) -> Iterator[tuple[Tensor, Extra]]:
    """Copies each step's tensor to the host. The first is given at once, and on a GPU the others `AHEAD` behind."""

    def started(tensor: Tensor, extra: Extra) -> tuple[Tensor, Extra, torch.cuda.Event | None]:
        copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        return copy, extra, torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    copies = itertools.starmap(started, steps)
    pending = deque(itertools.islice(copies, 1))
    while pending:
        copy, extra, event = pending.popleft()
        if event is not None:
            event.synchronize()
        yield copy, extra
        pending.extend(itertools.islice(copies, (AHEAD if event else 1) - len(pending)))
