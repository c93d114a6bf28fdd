"""A call that can be stopped at any op, so that many calls can go through a model side by side.

Its Python runs in a thread of its own, which hands each ATen op to the caller and waits for the result. So only one
thread runs at a time, and all the arithmetic is in the caller's.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode


class Op(NamedTuple):
    func: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():  # the call's own thread has been through those layers
            return self.func(*self.args, **self.kwargs)


class _Abandoned(BaseException):
    pass


class _HandOver(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.ops: SimpleQueue[Op | BaseException | None] = SimpleQueue()
        self.results: SimpleQueue[Any] = SimpleQueue()
        self.is_abandoned = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.is_abandoned:
            self.ops.put(Op(func, args, kwargs or {}))
            result = self.results.get()
        if self.is_abandoned:
            raise _Abandoned
        return result


class Stepper:
    op: Op | None = None  # the one that it waits at; None once it has ended

    def __init__(self, call: Callable[[], object]) -> None:
        self._mode = _HandOver()
        self._thread = threading.Thread(target=self._work, args=(call,), daemon=True)
        self._thread.start()
        self._receive()

    def _work(self, call: Callable[[], object]) -> None:
        # Entering the mode would set global flags, which threads that leave in another order would not restore.
        torch._C._push_on_torch_dispatch_stack(self._mode)
        try:
            with torch.no_grad():
                call()
            self._mode.ops.put(None)
        except BaseException as error:
            self._mode.ops.put(error)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def _receive(self) -> None:
        self.op, message = None, self._mode.ops.get()
        if isinstance(message, BaseException):
            raise message
        self.op = message

    def answer(self, result: object) -> None:
        """Gives the op's result, and goes on to the next."""
        self._mode.results.put(result)
        self._receive()

    def close(self) -> None:
        self._mode.is_abandoned, self.op = True, None
        self._mode.results.put(None)
        self._thread.join()
        while not self._mode.ops.empty():  # an exception there holds the call's tensors
            self._mode.ops.get()
