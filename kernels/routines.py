"""Spares the host from choosing a call's kernels again, which takes longer than a small product does.

A call is watched the first time that it comes with some sizes and settings. If all it did was allocate and launch, its
*routine* does just that from then on, with the new call's tensors.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

MOST_ROUTINES = 4096
TRIES = 2  # since a first call may do more, such as an import
ALIGNMENT = 16  # Triton compiles other code for a pointer that is no multiple of it

Places = dict[int, int]  # by a tensor's address, its place among a call's arguments and then its allocations
Getter = Callable[[list[Tensor]], Any]


class Watcher(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.allocated: list[Tensor] = []
        self.launches: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.did_more = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.ops.aten.new_empty.default:
            self.allocated.append(result)
        elif not func.is_view:
            self.did_more = True
        return result


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


def _getter(argument: Any, places: Places) -> Getter | None:
    """For an argument that is or holds tensors. It keeps none of them alive."""
    if isinstance(argument, Tensor):
        place = places[argument.data_ptr()]
        return lambda tensors: tensors[place]
    if isinstance(argument, tuple) and any(isinstance(each, Tensor) for each in argument):
        own = [places[each.data_ptr()] for each in argument]
        return lambda tensors: tuple([tensors[place] for place in own])
    if isinstance(getattr(argument, "base", None), Tensor):  # a descriptor for TMA
        place = places[argument.base.data_ptr()]
        kind, fields = type(argument), {name: each for name, each in vars(argument).items() if name != "base"}
        return lambda tensors: kind(tensors[place], **fields)
    return None


class Repeat(NamedTuple):
    launch: Callable[..., object]
    arguments: list[Any]
    getters: dict[int, Getter]  # of the arguments that change

    @staticmethod
    def of(launch: Callable[..., object], arguments: tuple[Any, ...], places: Places) -> "Repeat":
        getters = {i: getter for i, each in enumerate(arguments) if (getter := _getter(each, places))}
        return Repeat(launch, [None if i in getters else each for i, each in enumerate(arguments)], getters)


class Routine(NamedTuple):
    allocations: list[tuple[torch.Size, torch.dtype]]
    repeats: list[Repeat]
    results: list[int] | int

    @staticmethod
    def of(watcher: Watcher, given: list[Tensor], result: Tensor | list[Tensor]) -> "Routine | None":
        tensors, results = given + watcher.allocated, [result] if isinstance(result, Tensor) else result
        places = {tensor.data_ptr(): place for place, tensor in enumerate(tensors)}
        try:
            repeats = [Repeat.of(*launch, places) for launch in watcher.launches]
            ends = [places[each.data_ptr()] for each in results]
        except KeyError:  # a piece of some tensor
            return None
        for place, each in zip(ends, results, strict=True):
            if place < len(given) or each.nbytes != tensors[place].nbytes or not each.is_contiguous():
                return None
            tensors[place] = each  # so that it is made in its final shape
        if watcher.did_more or len(places) < len(tensors):
            return None
        allocations = [(each.shape, each.dtype) for each in tensors[len(given) :]]
        return Routine(allocations, repeats, ends[0] if isinstance(result, Tensor) else ends)

    def __call__(self, tensors: list[Tensor]) -> Any:
        device = tensors[0].device
        tensors += [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.allocations]
        with torch.cuda.device(tensors[0].get_device()):
            for launch, fixed, getters in self.repeats:
                arguments = fixed.copy()
                for i, getter in getters.items():
                    arguments[i] = getter(tensors)
                launch(*arguments)
        return tensors[self.results] if isinstance(self.results, int) else [tensors[place] for place in self.results]


@functools.lru_cache(maxsize=MOST_ROUTINES)
def _known(*key: object) -> list[Routine | None]:
    """What came of watching each call with this key."""
    return []


forget = _known.cache_clear


def _kind(argument: Any, tensors: list[Tensor]) -> object:
    """All of an argument that a choice of kernels could depend on. Its tensors join `tensors`."""
    if isinstance(argument, Tensor):
        tensors.append(argument)
        return argument.shape, argument.stride(), argument.dtype, argument.get_device()
    return tuple([_kind(each, tensors) for each in argument]) if type(argument) is list else argument


def follow(run: Callable[..., Any], x: Tensor, parts: list[Tensor], *others: Any, **settings: Any) -> Any:
    """`run(x, parts, ...)`, where one of the other arguments is the format that fixes the parts' sizes."""
    tensors: list[Tensor] = []
    kinds = [_kind(each, tensors) for each in (x, *others, *settings.values())]
    tensors += parts
    if any([tensor.data_ptr() % ALIGNMENT for tensor in tensors]):  # noqa: C419
        return run(x, parts, *others, **settings)
    known = _known(run, parts[0].get_device(), len(parts), *kinds, *settings)
    if known and known[-1]:
        return known[-1](tensors)
    if len(known) >= TRIES:
        return run(x, parts, *others, **settings)
    token = WATCHER.set(watcher := Watcher())
    torch._C._push_on_torch_dispatch_stack(watcher)  # Entering the mode would set flags that threads share.
    try:
        result = run(x, parts, *others, **settings)
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        WATCHER.reset(token)
    known.append(Routine.of(watcher, tensors, result))
    return result


def by_routine(run: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Tensor, *others: Any, **settings: Any) -> Any:
        return follow(run, x, *others, **settings) if x.is_cuda else run(x, *others, **settings)

    return call
