"""What a fused kernel does before and after its products, as records, and in plain PyTorch as the reference."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.formats import transforms
from qcompile.formats.format import Format
from qcompile.formats.packed import part_specs

COLUMNS_DIFFER = "their column scales differ"
WIDEST_NORM = 2**15  # a block holds a whole row
NO_NORM = (None, 0.0, None, None, False)  # what kernels take for the fields of a `Norm`
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda y: F.gelu(y, approximate="tanh"),
    "quick_gelu": lambda y: y * torch.sigmoid(1.702 * y),
    "relu": F.relu,
    "relu_squared": lambda y: F.relu(y).square(),
    "sigmoid": torch.sigmoid,
}


def fusion_fault(formats: Sequence[Format]) -> str | None:
    """Why one fused kernel cannot read weights of these formats."""
    if not all(map(transforms.fit_fused_kernels, formats)):
        return "a weight has transforms"
    if len({replace(fmt.core, N=1) for fmt in formats}) > 1:
        return f"their formats differ ({', '.join(fmt.label for fmt in formats)})"
    return (
        COLUMNS_DIFFER
        if len({(fmt.permuted, fmt.column_scaled, fmt.mixed, fmt.input_rotation) for fmt in formats}) > 1
        else None
    )


class Layer(NamedTuple):
    format: Format
    parts: list[Tensor]
    bias: Tensor | None = None

    def part(self, name: str) -> Tensor:
        return self.parts[list(part_specs(self.format)).index(name)]

    @property
    def columns(self) -> Tensor | None:
        """What the input is multiplied by. A fused kernel takes its first layer's for all."""
        return self.part("column_scale") if self.format.column_scaled else None

    @property
    def core(self) -> "Layer":
        return Layer(self.format.core, self.parts[: len(part_specs(self.format.core))], self.bias)


def biases_of(layers: list[Layer]) -> tuple[Tensor | None, ...] | None:
    return None if layers[0].bias is None else tuple(layer.bias for layer in layers)


class Norm(NamedTuple):
    """Over the last axis, in float32."""

    kind: str  # "rms" or "layer"
    eps: float
    gain: Tensor | None = None
    shift: Tensor | None = None
    plus_one: bool = False  # the factor is `1 + gain`

    def checked(self) -> "Norm":
        if self.kind not in ("rms", "layer"):
            raise ValueError(f"a norm is 'rms' or 'layer'; got {self.kind!r}")
        return self

    def fits_kernel(self, x: Tensor) -> bool:
        vectors = (vector for vector in (self.gain, self.shift) if vector is not None)
        return x.shape[-1] <= WIDEST_NORM and all(v.shape == x.shape[-1:] and v.device == x.device for v in vectors)

    def apply(self, x: Tensor) -> Tensor:
        y = x.float()
        if self.kind == "layer":
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps)
        if self.gain is not None:
            y = y * (self.gain.float() + 1 if self.plus_one else self.gain)
        return (y if self.shift is None else y + self.shift).to(x.dtype)


class Epilogue(NamedTuple):
    """`activation(y) + residual`. With a gate, `y` is one of two halves, and the other multiplies its activation."""

    activation: str | None = None
    gate: int | None = None  # which half is activated; the halves are two layers' outputs, or one's cut in two
    residual: Tensor | None = None

    @property
    def is_empty(self) -> bool:
        return all(field is None for field in self)

    def widths(self, layers: list[Layer]) -> list[int]:
        widths = [layer.format.N for layer in layers]
        return widths if self.gate is None else [sum(widths) // 2]

    def apply(self, outputs: list[Tensor]) -> list[Tensor]:
        if self.is_empty:
            return outputs
        halves = outputs if self.gate is None or len(outputs) == 2 else outputs[0].chunk(2, -1)
        y = halves[self.gate or 0]
        if self.activation is not None:
            y = ACTIVATIONS[self.activation](y)
        if self.gate is not None:
            y = y * halves[1 - self.gate]
        return [y if self.residual is None else y + self.residual]


class Attention(NamedTuple):
    """One new position for each of `B` sequences. The caches are written in place."""

    query: Tensor  # [B, query heads, 1, D]
    key: Tensor  # [B, key heads, 1, D]
    value: Tensor
    keys: Tensor  # [B, key heads, L, D]
    values: Tensor
    position: Tensor  # one int64: the slot that takes the key and the value
    mask: Tensor  # bool [B or 1, 1, 1, L]
    scale: float
    cos: Tensor | None = None  # [B or 1, 1, 1, R]: the first R columns of a head are rotated, half against half
    sin: Tensor | None = None
    eps: float | None = None  # of an RMS norm on each head of the query and the key, before the rotation
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    plus_one: bool = False

    def _prepared(self, x: Tensor, gain: Tensor | None) -> Tensor:
        if self.eps is not None:
            x = Norm("rms", self.eps, gain, None, self.plus_one).apply(x)
        if self.cos is None or self.sin is None:
            return x
        turned, rest = x[..., : self.cos.shape[-1]], x[..., self.cos.shape[-1] :]
        low, high = turned.chunk(2, -1)
        return torch.cat([turned * self.cos + torch.cat([-high, low], -1) * self.sin, rest], -1).to(x.dtype)

    def apply(self) -> Tensor:
        query = self._prepared(self.query, self.query_gain)
        self.keys.index_copy_(2, self.position.reshape(1), self._prepared(self.key, self.key_gain))
        self.values.index_copy_(2, self.position.reshape(1), self.value)
        # A group's heads are taken as the positions of one head, so that the cache is not repeated.
        grouped = query.reshape(*self.keys.shape[:2], -1, query.shape[-1])
        y = F.scaled_dot_product_attention(grouped, self.keys, self.values, self.mask, scale=self.scale)
        return y.reshape(query.shape).contiguous()
