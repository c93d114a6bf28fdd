"""A model's decode step, compiled once for caches of every length."""

import functools
import types
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from qcompile.backend import frames
from qcompile.backend.effects import needs_host
from qcompile.backend.entry import backend
from qcompile.generation import replay
from qcompile.generation.cache import StepCache
from qcompile.options import Options
from qcompile.plan.program import Program

MOST_KEPT_BYTES = 2**29  # of a step's inputs, from one call to the next


class NeedsHost(RuntimeError):
    """A step cannot be replayed, since the host takes part in it."""


def _refuse_host_work(program: Program) -> None:
    if needs_host(program):
        raise NeedsHost("the step reads values on the host, or spans several devices")


def _compile(captured: GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    binder = backend(captured, inputs, options=options, caller_replays=True)
    binder.compiled = functools.partial(replay.noticed, binder.compiled)
    return binder


def _forward(model: nn.Module, inputs: dict[str, Any], cache: StepCache, counters: list[Tensor]) -> Tensor:
    for states in cache.states:  # so that the compiler knows one length, not one for each tensor
        torch._check(states.shape[2] == inputs["attention_mask"].shape[1])
        torch._check(states.shape[0] == inputs["attention_mask"].shape[0])
    logits = model(**inputs, use_cache=True, return_dict=True).logits[:, -1]
    for counter in counters:
        counter.add_(1)
    return logits


@dataclass
class Inputs:
    """What a step reads. It advances the positions itself."""

    tokens: Tensor  # [B, 1]
    positions: Tensor | None  # [B, 1], for a model that takes them
    mask: Tensor  # bool [B, capacity]
    cache: StepCache
    cache_name: str

    def __post_init__(self) -> None:
        self.named = {"input_ids": self.tokens, "attention_mask": self.mask, self.cache_name: self.cache}
        self.counters = [self.cache.position]
        if self.positions is not None:
            self.named["position_ids"] = self.positions
            self.counters.append(self.positions)
        for tensor, axis in ((self.mask, 1), *((states, 2) for states in self.cache.states)):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
        for tensor in (self.tokens, self.mask, *self.counters[1:], *self.cache.states):
            if len(tensor) > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        self.graph = replay.StepGraph()
        stream = torch.cuda.current_stream(self.tokens.device) if self.tokens.is_cuda else None
        self.kind = self.cache_name, stream, [(each.shape, each.dtype, each.is_inference()) for each in self.tensors]

    @property
    def tensors(self) -> list[Tensor]:
        """Not stored, since a cache that grows gives its memory back layer by layer."""
        return [self.tokens, self.mask, *self.counters, *self.cache.states]


@dataclass
class Step:
    options: dict[str, Any]
    is_whole: bool | None = None  # whether it is one graph that needs no host; None until it has run

    def __post_init__(self) -> None:
        # Dynamo counts compilations by code object, and one model's must not use up another's.
        own = types.FunctionType(_forward.__code__.replace(), _forward.__globals__)
        passes = [*Options.parse(self.options).passes, _refuse_host_work]
        options: dict[str, Any] = self.options | {"passes": passes, "cudagraphs": False}
        self.compiled = torch.compile(own, backend=_compile, fullgraph=True, dynamic=False, options=options)
        self.kept: deque[Inputs] = deque(maxlen=1)

    def keep(self, inputs: Inputs) -> None:
        """For their graph's sake. Not under autocast, whose copies of weights end with it."""
        is_small = sum(each.nbytes for each in inputs.tensors) <= MOST_KEPT_BYTES
        if inputs.graph.captured and is_small and not torch.is_autocast_enabled("cuda"):
            self.kept.append(inputs)

    def in_kept_memory(self, inputs: Inputs) -> Inputs:
        """The same values, where the last call's graph reads them if they fit there. No other call gets that memory."""
        try:
            kept = self.kept.pop()
        except IndexError:
            return inputs
        if kept.kind != inputs.kind:
            return inputs
        torch._foreach_copy_(kept.tensors, inputs.tensors)
        return kept

    def __call__(self, model: nn.Module, inputs: Inputs) -> Tensor:
        if self.is_whole is not False:
            try:
                with frames.leaving_no_weak_references():
                    logits = self.compiled(model, inputs.named, inputs.cache, inputs.counters)
            except Exception as error:
                if not isinstance(frames.cause(error), (NeedsHost, *frames.CAPTURE_FAILURES)):
                    raise
            else:
                self.is_whole = True
                return logits
        self.is_whole = False
        return _forward(model, inputs.named, inputs.cache, inputs.counters)


_STEPS: weakref.WeakKeyDictionary[nn.Module, dict[Options, Step]] = weakref.WeakKeyDictionary()


def step_of(model: nn.Module, options: dict[str, Any]) -> Step:
    steps, key = _STEPS.setdefault(model, {}), Options.parse(options)
    return steps.get(key) or steps.setdefault(key, Step(options))
