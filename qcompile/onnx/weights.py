"""Quantized weights as modules whose calls trace to ONNX nodes. `functions.py` defines those nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qcompile.formats import inputs, transforms
from qcompile.formats.bits import pack_bits, pad_to, round_up
from qcompile.formats.format import PER_ROW, Format
from qcompile.formats.packed import PackedWeight, row_runs
from qcompile.onnx.planes import CPU, block_of, planes_of, width_of

DOMAIN = "ai.qcompile"
BNB_TYPES = {"fp4": 0, "nf4": 1}
CONTRIB = {"PackedLinear": "MatMulNBits", "PackedEmbedding": "GatherBlockQuantized", "TableLinear": "MatMulBnb4"}


@dataclass(frozen=True)
class Target:
    name: str = "cpu"
    int8_inputs: bool = False
    standard: bool = False
    has_functions: bool = True  # `torch.onnx.export` alone cannot add any

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.name == "cpu" else torch.float16


def _narrowest(values: Tensor) -> Tensor:
    return values.bfloat16() if torch.equal(values.bfloat16().float(), values) else values


class Core(nn.Module):
    """The cores of weights of one coding that read one input, one below the other."""

    def __init__(self, weights: list[PackedWeight], target: Target, is_table: bool = False) -> None:
        super().__init__()
        runs = [each.affine(rows) for each in weights for rows in row_runs(each.format.core)]
        codes, scale, zero = (torch.cat(each).to(CPU) for each in zip(*runs, strict=True))
        self.format = fmt = replace(weights[0].format.core, N=len(codes))
        self.target, self.block, self.width = target, block_of(fmt), width_of(fmt)
        self.is_bnb = fmt.grid in BNB_TYPES and not target.standard and not is_table
        group = torch.arange(0, self.width, self.block, device=CPU).div(fmt.group_width, rounding_mode="floor")
        tensors: dict[str, Tensor | None] = {"row_scale": None, "offsets": None}
        if self.is_bnb:
            pairs = pack_bits(pad_to(codes, fmt.N, self.width), 4).flatten()
            tensors |= {"codes": pairs << 4 | pairs >> 4, "scales": _narrowest(scale.float()[:, group].flatten())}
        else:
            tensors |= self._planes(codes, scale, zero, group)
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.contiguous())

    def _planes(self, codes: Tensor, scale: Tensor, zero: Tensor, group: Tensor) -> dict[str, Tensor | None]:
        fmt, whole_bytes = self.format, self.target.int8_inputs or self.target.name == "cuda"
        tensors: dict[str, Tensor | None] = {}
        if fmt.group_size == PER_ROW and self.target.name == "cpu":  # Then one row of block scales serves all.
            tensors["row_scale"], scale = scale.float()[:, 0], torch.ones(1, 1, device=CPU)
        found, offsets = planes_of(fmt, codes, scale, zero, whole_bytes)
        self.bits = 8 if fmt.bits == 8 and whole_bytes and not fmt.is_e4m3 else 4
        self.pieces, self.count = len(found), sum(len(each.scales) for each in found)

        def by_block(tables: list[Tensor]) -> Tensor:
            height = max(map(len, tables))
            return torch.cat([each.expand(height, fmt.groups)[:, group] for each in tables], 1)

        zeros = by_block([zero for each in found for zero in each.zeros])
        self.is_symmetric = bool((zeros == 2 ** (self.bits - 1)).all()) and not self.target.standard
        tensors["scales"] = _narrowest(by_block([scale for each in found for scale in each.scales]))
        tensors["zero_points"] = pack_bits(
            pad_to(zeros, len(zeros), round_up(zeros.shape[1], 8 // self.bits)), self.bits
        )
        tensors["offsets"] = None if offsets is None else offsets.expand(fmt.N, fmt.groups).to(self.target.dtype)
        for i, each in enumerate(found):
            stored = each.codes if each.table is not None else each.codes.view(fmt.N, -1, self.block * self.bits // 8)
            tensors |= {f"codes{i or ''}": stored, f"table{i or ''}": each.table}
        return tensors

    def _node(self, name: str, given: list[Tensor | None], shape: tuple[Any, ...], **attributes: Any) -> Tensor:
        op = f"{DOMAIN}::{name}" if self.target.has_functions else f"com.microsoft::{CONTRIB[name]}"
        return torch.onnx.ops.symbolic(op, given, attributes, dtype=self.target.dtype, shape=shape, version=1)

    def _operands(self) -> list[Tensor]:
        """All constant, so a runtime works them out once."""
        N, pieces = self.format.N, []
        for i in range(self.pieces):
            codes, table = self.get_buffer(f"codes{i or ''}"), getattr(self, f"table{i or ''}")
            blocks = (N, -1, self.block // 2)
            pieces.append(
                codes
                if table is None
                else F.embedding(codes.int() % len(table), table.flatten(1))
                .unflatten(2, table.shape[1:])
                .transpose(1, 2)
                .reshape(blocks)
            )
        scales, zeros = self.get_buffer("scales"), self.get_buffer("zero_points")
        scales = scales if self.target.has_functions and len(scales) == N else scales.to(self.target.dtype)
        whole = (each if len(each) == N else each.expand(N, -1) for each in (scales, zeros))
        return [torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0], *whole]

    def forward(self, x: Tensor) -> Tensor:
        fmt, shape = self.format, (*x.shape[:-1], self.format.N)
        rows = x if self.width == fmt.K else F.pad(x, (0, self.width - fmt.K))
        sizes = {"N": fmt.N, "block_size": self.block}
        if self.is_bnb:
            scales = self.get_buffer("scales") if self.target.has_functions else self.get_buffer("scales").to(x.dtype)
            given = [rows, self.get_buffer("codes"), scales]
            return self._node("TableLinear", [*given], shape, K=self.width, quant_type=BNB_TYPES[fmt.grid], **sizes)
        codes, scales, zeros = self._operands()  # With no zero points, the runtime's kernel is faster.
        repeated = torch.cat([rows] * self.count, -1) if self.count > 1 else rows
        sizes |= {"K": self.count * self.width, "bits": self.bits, "accuracy_level": 4 * self.target.int8_inputs}
        y = self._node("PackedLinear", [repeated, codes, scales, *[zeros] * (not self.is_symmetric)], shape, **sizes)
        if self.offsets is not None:
            width = min(fmt.group_width, fmt.K)
            y = y + F.linear(
                F.pad(x, (0, fmt.groups * width - fmt.K)).unflatten(-1, (-1, width)).sum(-1), self.get_buffer("offsets")
            )
        return y if self.row_scale is None else y * self.get_buffer("row_scale")

    def rows(self, index: Tensor) -> Tensor:
        fmt, (codes, *tables) = self.format, self._operands()
        index = index.where(index >= 0, fmt.N)  # ONNX would count from the end, where torch raises
        sizes = {"bits": self.bits, "block_size": self.block, "gather_axis": 0, "quantize_axis": 1}
        y = self._node(
            "PackedEmbedding", [codes.flatten(1), index, *tables], (*index.shape, self.count * self.width), **sizes
        )
        y = y.unflatten(-1, (self.count, -1)).sum(-2) if self.count > 1 else y
        y = y if self.width == fmt.K else y[..., : fmt.K]
        if self.offsets is not None:
            y = (
                y
                + F.embedding(index, self.get_buffer("offsets")).repeat_interleave(min(fmt.group_width, fmt.K), -1)[
                    ..., : fmt.K
                ]
            )
        return y if self.row_scale is None else y * F.embedding(index, self.get_buffer("row_scale")[:, None])


def _split(y: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """torch's own would become a sequence, which is slower."""
    shapes, given = [(*y.shape[:-1], width) for width in widths], [y, torch.tensor(widths)]
    return torch.onnx.ops.symbolic_multi_out(
        "Split", given, {"axis": -1}, dtypes=[y.dtype] * len(widths), shapes=shapes
    )


class _Transforms(nn.Module):
    def __init__(self, weight: PackedWeight, names: list[str], dtype: torch.dtype) -> None:
        super().__init__()
        self.format = weight.format
        for name in names:
            part = weight.parts[name].to(CPU)
            self.register_buffer(
                name, part.to({"column_scale": dtype, "permutation": torch.int64}.get(name, part.dtype))
            )

    @property
    def parts(self) -> dict[str, Tensor]:
        return dict(self.named_buffers())


class Weights(nn.Module):
    """Up to four linears of one input, or one table."""

    def __init__(self, weights: list[PackedWeight], target: Target, is_table: bool = False) -> None:
        super().__init__()
        self.core, shared = Core(weights, target, is_table), transforms.input_parts(weights[0].format)
        self.before = _Transforms(weights[0], shared, target.dtype)
        own = ([name for name in transforms.specs(each.format) if name not in shared] for each in weights)
        self.after = nn.ModuleList(_Transforms(*each, target.dtype) for each in zip(weights, own, strict=True))

    def forward(self, x: Tensor, is_scaled: bool = False) -> list[Tensor]:
        fmt: Format = self.before.format
        if transforms.only_scale_columns(fmt) and not fmt.mixed:
            rows = x * self.before.get_buffer("column_scale") if fmt.column_scaled and not is_scaled else x
        else:
            rows = transforms.transform_input(x, fmt, self.before.parts).to(x.dtype)
        y, sides = (
            self.core(inputs.rounded(rows, fmt.input_dtype)),
            [each for each in self.after if isinstance(each, _Transforms)],
        )
        ys = _split(y, [each.format.core.N for each in sides]) if len(sides) > 1 else [y]
        return [
            transforms.transform_output(y, each.format, each.parts).to(x.dtype) if each.parts else y
            for y, each in zip(ys, sides, strict=True)
        ]

    def embed(self, index: Tensor) -> Tensor:
        rows, (after,) = self.core.rows(index), self.after
        y = transforms.restore_columns(rows, self.before.format, self.before.parts)
        return (y * after.get_buffer("row_scale")[index, None] if self.before.format.row_scaled else y).to(rows.dtype)
