"""A user's own decoding loop, which runs a float model, a peer's and qcompile's alike."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from qcompile import texts
from qcompile.weight import is_quantized

Run = Callable[[int], object]  # takes a number of steps
ROOM = 384  # in a static cache, after the prompt


def backend_of(model: Any) -> str:
    return "qcompile" if is_quantized(model) else "inductor"


class Steps:
    """A static cache after an eager prefill, and the state that a hand-written loop keeps."""

    def __init__(self, model: Any, prompt: Tensor, room: int = ROOM) -> None:
        self.length = prompt.shape[1]
        layers = [transformers.StaticLayer(self.length + room) for _ in range(model.config.num_hidden_layers)]
        self.cache = transformers.Cache(layers=layers)
        self.position = prompt.new_full((len(prompt), 1), self.length)
        self.arguments = {texts.cache_name(model): self.cache}  # of each step, but for the token
        self.token = model(prompt, **self.arguments, logits_to_keep=1).logits.argmax(-1)
        self.arguments["position_ids"] = self.position

    def rewind(self) -> None:
        for counter in (self.position, *(layer.cumulative_length for layer in self.cache.layers)):
            counter.fill_(self.length)


def own_loop(model: Any, prompt: Tensor, room: int = ROOM, eager: bool = False) -> Run:
    """Over a model compiled with `mode="reduce-overhead"`, unless it is `eager`."""
    state = Steps(model, prompt, room)
    fast = model if eager else torch.compile(model, backend=backend_of(model), mode="reduce-overhead")

    def run(count: int) -> None:
        state.rewind()
        token = state.token
        for _ in range(count):
            token = fast(token, **state.arguments).logits.argmax(-1)
            state.position += 1

    return run
