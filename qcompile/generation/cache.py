"""The KV cache of the decode steps, which stays in place. Users see only transformers' own caches."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import cache_utils

READABLE = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def is_readable(cache: Any) -> bool:
    known = type(cache) in (transformers.DynamicCache, transformers.StaticCache) and not cache.offloading
    return known and all(type(layer) in READABLE for layer in cache.layers)


class _Layer(cache_utils.CacheLayerMixin):
    """Token `i` lies in slot `i`, in a sliding layer too: the model's mask is what hides the older ones."""

    is_compileable = True
    is_sliding = False

    def __init__(self, position: Tensor) -> None:
        super().__init__()
        self.position, self.is_initialized = position, True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        raise AssertionError("a layer is filled when it is made")

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.keys.index_copy_(2, self.position, key_states), self.values.index_copy_(
            2, self.position, value_states
        )

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Tensor:
        return self.position[0]

    def get_max_length(self) -> int:
        return self.keys.shape[2]


def _placed(states: Tensor, length: int, capacity: int) -> Tensor:
    """A buffer where the states end at `length`. A sliding layer has kept only its last ones."""
    held = min(states.shape[2], length)
    buffer = states.new_zeros((*states.shape[:2], capacity, states.shape[3]))
    buffer[:, :, length - held : length] = states[:, :, :held]
    return buffer


class StepCache(transformers.Cache):
    def __init__(self, source: Any, length: int, capacity: int, release: bool = False) -> None:
        """Copies the first `length` tokens of another cache. With `release`, that one's memory goes layer by layer."""
        self.position = torch.full((1,), length, device=source.layers[0].keys.device)
        super().__init__(layers=[_Layer(self.position) for _ in source.layers])
        for own, other in zip(self.layers, source.layers, strict=True):
            own.keys, own.values = (_placed(states, length, capacity) for states in (other.keys, other.values))
            if release:
                other.keys = other.values = None

    @property
    def states(self) -> list[Tensor]:
        return [states for layer in self.layers for states in (layer.keys, layer.values)]

    def append_to(self, target: Any, start: int, end: int) -> None:
        for i, layer in enumerate(self.layers):
            target.update(layer.keys[:, :, start:end], layer.values[:, :, start:end], i)
