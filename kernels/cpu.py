"""The CPU path: the fastest of torch's routes for the format, the row count and the processor.

torch's packed kernels are fast only in bfloat16, which is therefore the compute dtype. They decode the weight again for
every few rows, so many rows go to a float product on a decoded copy instead. So do all rows of the other families.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from qcompile.formats import cpu, inputs, transforms
from qcompile.formats.bits import pad_to
from qcompile.formats.families import family_of
from qcompile.formats.format import Format
from qcompile.formats.packed import by_column
from qcompile.kernels.reference import core, gather

__all__ = ["core", "gather", "linear"]

PANEL = 2**20  # weights decoded at a time, so that they stay in cache


@functools.cache
def _has(*features: str) -> bool:
    return any(torch.cpu.get_capabilities().get(feature) for feature in features)


def _float_dtype(rows: int) -> torch.dtype:
    """The one in which this processor multiplies fastest, the cast of the weights included."""
    return torch.bfloat16 if rows >= 8 and _has("avx512_bf16", "amx_bf16", "bf16") else torch.float32


def _panels(fmt: Format) -> list[slice]:
    step = max(PANEL // (fmt.K * cpu.BAND_ROWS), 4) * cpu.BAND_ROWS
    return [slice(start, start + step) for start in range(0, fmt.N, step)]


def _by_panel(x: Tensor, fmt: Format, decoded: Callable[[slice], Tensor]) -> Tensor:
    """`decoded` gives some rows of the weight, transposed."""
    y = x.new_empty((len(x), fmt.N))
    for rows in _panels(fmt):
        torch.mm(x, decoded(rows)[:, : fmt.N - rows.start].to(x.dtype), out=y[:, rows])
    return y


def _is_few(fmt: Format, rows: int) -> bool:
    return rows < 96 * 4 // fmt.field_bits


def is_one_call(fmt: Format, rows: int) -> bool:
    """Whether a product is one of torch's packed kernels, with only casts and padding around it."""
    return fmt.grid == "affine" and fmt.bits >= 4 and transforms.only_scale_columns(fmt) and _is_few(fmt, rows)


def _nibbles_product(x: Tensor, fmt: Format, parts: list[Tensor]) -> Tensor:
    x, dtype = inputs.rounded(x, fmt.input_dtype), _float_dtype(len(x))
    if not _is_few(fmt, len(x)):
        x = pad_to(x.to(dtype), len(x), cpu.padded_width(fmt))
        return _by_panel(x, fmt, lambda rows: cpu.decode_transposed(fmt, parts[0], parts[1], rows, dtype))
    x = pad_to(x.bfloat16(), len(x), cpu.padded_width(fmt))
    x = x if fmt.field_bits == 4 else torch.cat([x, x], dim=1)
    x = x.as_strided(x.shape, (x.shape[1], 1))  # As it is. Inductor might otherwise lay it out transposed.
    return torch._weight_int4pack_mm_for_cpu(x, cpu.nibbles_of(fmt, parts[0]), cpu.block_width(fmt), parts[1])


def _values(codes: Tensor, fmt: Format) -> Tensor:
    """With its fields moved to a float16's, an e4m3 number is 2**8 too small. This is ten times faster than a cast."""
    if not fmt.is_e4m3:
        return codes
    return codes.short().bitwise_left_shift_(7).bitwise_and_(-0x4001).view(torch.half).float()


def _bytes_product(x: Tensor, fmt: Format, codes: Tensor, scale: Tensor) -> Tensor:
    assert fmt.input_dtype is not None
    rounded, unit = inputs.round_rows(pad_to(x, len(x), cpu.padded_width(fmt)), fmt.input_dtype)
    dtype = _float_dtype(len(x))
    if not fmt.is_e4m3 and _has("avx512_vnni") and fmt.K <= 2**16:  # without VNNI it is a plain loop
        y = torch._int_mm(rounded, codes.T)
    elif not fmt.is_e4m3 and len(x) < 32:
        y = torch._weight_int8pack_mm(rounded.bfloat16(), codes, torch.ones(fmt.N, dtype=torch.bfloat16, device="cpu"))
    else:
        rounded = _values(rounded.view(torch.int8), fmt).to(dtype)
        rounded = rounded * 2.0**16 if fmt.is_e4m3 else rounded
        y = _by_panel(rounded, fmt, lambda rows: _values(codes[rows], fmt).T)
    return y.float().mul_(unit).mul_(scale.T)


def _streams_product(x: Tensor, fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor | None = None) -> Tensor:
    def decoded(rows: slice) -> Tensor:
        zero = scale if zero_point is None else by_column(fmt, zero_point[rows])  # unread where there are none
        levels = family_of(fmt).stream_levels(codes[rows], zero)
        if fmt.K % fmt.group_width:  # a short group
            return levels.mul_(by_column(fmt, scale[rows])).T
        return levels.unflatten(1, (fmt.groups, -1)).mul_(scale[rows, :, None].float()).flatten(1).T

    return _by_panel(x if x.dtype == _float_dtype(len(x)) else x.float(), fmt, decoded)


def linear(x: Tensor, fmt: Format, parts: list[Tensor], bias: Tensor | None) -> Tensor:
    if cpu.is_canonical(fmt):
        y = _streams_product(x, fmt, *parts)
    else:
        y = _bytes_product(x, fmt, *parts[:2]) if fmt.is_plain_bytes else _nibbles_product(x, fmt, parts)
    y = y[:, : fmt.N].to(x.dtype).contiguous()
    if bias is None:
        return y
    return y + bias if is_one_call(fmt, len(x)) else y.add_(bias)  # a compiler traces the first
