"""A user's own decoding loop, which runs a float model, a peer's and qcompile's alike."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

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
        self.token = model(prompt, past_key_values=self.cache, logits_to_keep=1).logits.argmax(-1)
        self.position = torch.full_like(self.token, self.length)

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
            token = fast(token, past_key_values=state.cache, position_ids=state.position).logits.argmax(-1)
            state.position += 1

    return run
