"""QuIP#'s E8P12 codes: `W = diag(SV) @ M_N @ diag(Wscale) @ C @ M_K.T @ diag(SU)`, where `M = kron(R, H)`.

QuIP-for-all stores codes row by row, and orders their sign bits in its own way. quip-sharp stores them in tiles, and
rotates q/k/v, and up/gate, as one matrix each.
"""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcompile.checkpoints.files import file_tensors
from qcompile.checkpoints.readers.layer import Settings, StoredLayer, require
from qcompile.formats.bits import pack_bits, unpack_bits
from qcompile.formats.families.lattice import SIGN_BITS
from qcompile.formats.format import PER_ROW, RESIDUALS, Format, rotated_width
from qcompile.formats.packed import PackedWeight, resident_layout

BITS = {"e8p12": 2, "e8p12rvq3b": 3, "e8p12rvq4b": 4}
NOMINAL = dict(enumerate(RESIDUALS.values(), 2))
FOR_ALL_SIGN_BITS = (7, 5, 6, 4, 3, 1, 2, 0)
SHARP_ORDERS = (172, 156, 140, 124, 116, 108, 60, 52, 36, 28, 20, 12)
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "upgate_proj": ("up_proj", "gate_proj")}


def _is_sharp(settings: Settings) -> bool:
    return settings["quant_method"] == "quip-sharp"


def check(settings: Settings) -> None:
    bits = BITS[require(settings, "codebook", *BITS)]
    if _is_sharp(settings):
        require(settings, "codebook_version", int(bits == 2), default=0)
        require(settings, "lora_rank", 0, default=0)
    else:
        require(settings, "rescale_WH", False, default=False)  # which its writer folds in the wrong way round


def _fixed_factor(order: int, settings: Settings) -> Tensor:
    if order == 1:
        return torch.ones(1, 1, device="cpu")
    path = settings.get("hadamard_tables")
    if path is None or str(order) not in (tables := file_tensors(Path(path))):
        raise ValueError(
            f"it needs its writer's Hadamard table of order {order}, which no checkpoint holds. Pass hadamard_tables=, "
            f"a safetensors file that has it under the name '{order}'"
        )
    table = tables[str(order)].read().float()
    if table.shape != (order, order) or not torch.equal(table @ table.T, order * torch.eye(order, device="cpu")):
        raise ValueError(f"{tables[str(order)]} is not a Hadamard matrix of ones and minus ones")
    return table / order**0.5


def _odd_part(width: int) -> int:
    return width // (width & -width)


def _build(
    layer: StoredLayer,
    stream: Tensor,
    residual: float,
    scale: Tensor,
    sides: list[Tensor],
    factors: list[Tensor],
    **cut: int,
) -> PackedWeight:
    """`stream` is `[rows, K / 8, bytes]`. The lists are of the input's side and then the output's."""
    bits, (left, right) = stream.shape[-1], (each.float().to(layer.device) for each in factors)
    coding: dict[str, Any] = {"grid": "e8p", "residual": float(residual) if bits > 2 else 0.0, **cut}
    coding |= {"column_scaled": True, "row_scaled": True, "input_rotation": len(left), "output_rotation": len(right)}
    fmt = Format(bits, layer.N, layer.K, PER_ROW, resident_layout(layer.device), torch.float32, **coding)
    scale, stream = scale.float().reshape(-1, 1).expand(fmt.core.N, 1), stream.flatten(1)
    return PackedWeight.build(
        fmt,
        layer.device,
        lambda rows: (unpack_bits(stream[rows], bits), scale[rows], scale[rows].byte()),
        column_scale=sides[0].float().clone(),
        input_rotation=left.clone(memory_format=torch.contiguous_format),
        output_rotation=right.T.clone(memory_format=torch.contiguous_format),
        row_scale=sides[1].float().clone(),
    )


@functools.cache
def _our_signs(device: torch.device) -> Tensor:
    """For each low byte of QuIP-for-all's. Either dialect flips its own bit 0 where the byte's parity is odd."""
    bits = unpack_bits(torch.arange(256, device=device).byte()[:, None], 1)
    odd, ours = bits.sum(1).byte() % 2, torch.empty_like(bits)
    bits[:, 0] ^= odd
    ours[:, SIGN_BITS] = bits[:, FOR_ALL_SIGN_BITS]
    ours[:, 0] ^= odd
    return pack_bits(ours, 1)[:, 0]


def _read_for_all(layer: StoredLayer, settings: Settings, bits: int) -> PackedWeight:
    stored, factors, sides = layer.peek("Qidxs"), [], []
    sizes = stored.shape[1] * stored.itemsize * 8 // bits, stored.shape[0]
    for width, size, name, signs in zip(
        (layer.K, layer.N), sizes, ("had_left", "had_right"), ("SU", "SV"), strict=True
    ):
        odd = _odd_part(width)
        if settings.get("use_rand", True) and odd > 1:
            factors.append(layer.floats(name, (odd, odd)))
        else:
            factors.append(_fixed_factor(1 if odd == 1 or size != width or width % 4 else 4 * odd, settings))
        sides.append(layer.floats(signs, (width,)) if signs in layer else torch.ones(width, device=layer.device))
    K, N = (rotated_width(width, len(factor)) for width, factor in zip((layer.K, layer.N), factors, strict=True))
    dtype = torch.int16 if bits == 2 else torch.int32
    stream = layer.take("Qidxs", [dtype], (N, K * bits // 8 // dtype.itemsize)).view(torch.uint8).view(N, -1, bits)
    stream = stream.roll(2, -1)  # The first code is the high two bytes.
    for low in range(0, bits - 1, 2):
        stream[..., low] = _our_signs(layer.device)[stream[..., low].int()]
    layer.ignore("weight")
    residual = NOMINAL[bits] if settings.get("opt_resid_scale") is None else settings["opt_resid_scale"]
    return _build(layer, stream, residual, layer.floats("Wscale", (), (1,), (N,)), sides, factors)


def _untiled(words: Tensor) -> Tensor:
    """Bytes `[N, K / 8, 2]` from int64 `[N, K / 32]`. A word has four codes' high bytes, then their signs in turn."""
    N, each = len(words), words.contiguous().view(torch.uint8).view(-1, 8)
    low = pack_bits(unpack_bits(each[:, 4:], 1).view(-1, 8, 4).mT, 1)
    codes = torch.cat([low, each[:, :4, None]], -1).view(N // 16, -1, 8, 4, 2, 2, 2)
    # (strip, tile, pair, cell, column, row, byte) -> (strip, pair, row, tile, cell, column, byte)
    return codes.permute(0, 2, 5, 1, 3, 4, 6).reshape(N, -1, 2)


def _whole_of(layer: StoredLayer) -> tuple[StoredLayer, int, int | None]:
    """The stored layer that this one is part of, its first row there, and its place among the parts."""
    parent, dot, own = layer.name.rpartition(".")
    for name, parts in FUSED.items():
        if own in parts and layer.parent is not None and f"{parent}{dot}{name}.Qidxs" in layer.tensors:
            heights = [len(layer.parent.get_parameter(f"{part}.weight")) for part in parts]
            whole = replace(layer, prefix=f"{parent}{dot}{name}.", N=sum(heights))
            return whole, sum(heights[: parts.index(own)]), parts.index(own)
    return layer, 0, None


def _read_sharp(layer: StoredLayer, settings: Settings, bits: int) -> PackedWeight | None:
    whole, start, part = _whole_of(layer)
    if "Qidxs" not in whole:
        return None
    N, K = whole.N, whole.K
    first, second = whole.take("Qidxs", [torch.int64], (N, K * bits // 64)).tensor_split([K // 32], 1)
    rest = [] if bits == 2 else [_untiled(second) if bits == 4 else second.contiguous().view(torch.uint8)[..., None]]
    orders = [1 if _odd_part(n) == 1 else next((each for each in SHARP_ORDERS if n % each == 0), 0) for n in (K, N)]
    if 0 in orders or [rotated_width(n, order) for n, order in zip((K, N), orders, strict=True)] != [K, N]:
        raise whole.fault("Qidxs", f"quip-sharp has no rotation for {N} x {K}")
    columns, rows = whole.floats("SU", (K,)).float(), whole.floats("SV", (N,))[start : start + layer.N].float()
    if settings.get("rescale_WH"):
        columns = columns / whole.floats("scaleWH", (K,))
    if part is not None:
        rows = rows * whole.floats("fuse_scales", (len(FUSED[whole.name.rpartition(".")[2]]),))[part]
    whole.ignore("codebook_id")
    residual = 1 / given if (given := settings.get("resid_scale_override") or 0) > 0 else NOMINAL[bits]
    stream, factors = torch.cat([_untiled(first), *rest], -1), [_fixed_factor(order, settings) for order in orders]
    cut = {} if part is None else {"first_row": start, "rotated_rows": N}
    return _build(layer, stream, residual, whole.floats("Wscale", (), (1,)), [columns, rows], factors, **cut)


def read(layer: StoredLayer, settings: Settings) -> PackedWeight | None:
    bits = BITS[settings["codebook"].lower()]
    if _is_sharp(settings):
        return _read_sharp(layer, settings, bits)
    return _read_for_all(layer, settings, bits) if "Qidxs" in layer else None
