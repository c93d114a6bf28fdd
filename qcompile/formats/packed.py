"""A packed weight: a format with its parts, checked when it is built, and the reference that kernels are judged by."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from qcompile.formats import canonical, cpu, tiled, transforms
from qcompile.formats.families import family_of
from qcompile.formats.format import Format, LayoutName, PartSpec, dtype_name

LAYOUTS: dict[LayoutName, ModuleType] = {"canonical": canonical, "tiled": tiled, "cpu": cpu}
_FINGERPRINT = "_qcompile_fingerprint"

Unpacked = tuple[Tensor, Tensor, Tensor]  # uint8 codes [rows, K], scale and zero point [rows, groups]


def resident_layout(device: torch.device) -> LayoutName:
    return "tiled" if device.type == "cuda" else "cpu" if device.type == "cpu" else "canonical"


def _specs_of_no_layout(fmt: Format) -> dict[str, PartSpec]:
    return ({"unit": PartSpec((fmt.N,), torch.float32)} if fmt.grid == "stepped" else {}) | transforms.specs(fmt)


@functools.cache
def part_specs(fmt: Format) -> dict[str, PartSpec]:
    """Every part of a format, in the order in which ops take them."""
    return LAYOUTS[fmt.layout].specs(fmt.core) | _specs_of_no_layout(fmt)


def split_parts(parts: Sequence[Any], formats: Sequence[str]) -> Iterator[tuple[Format, list[Any]]]:
    """Each weight's format and parts, from the flat lists that an op takes. The last weight gets all that are left."""
    start = 0
    for count, fmt in enumerate(map(Format.parse, formats), 1):
        end = len(parts) if count == len(formats) else start + len(part_specs(fmt))
        yield fmt, list(parts[start:end])
        start = end


def packed_bytes(fmt: Format) -> int:
    return sum(prod(spec.shape) * spec.dtype.itemsize for spec in part_specs(fmt).values())


def stored_bytes(fmt: Format) -> int:
    """In the layout that no device dictates."""
    return packed_bytes(replace(fmt, layout="canonical"))


def part_faults(fmt: Format, parts: dict[str, Tensor]) -> Iterator[str]:
    """One sentence for each way in which the parts are not what the format says."""
    specs = part_specs(fmt)
    if parts.keys() != specs.keys():
        yield f"expected the parts {list(specs)}, found {list(parts)}"
        return
    for name, spec in specs.items():
        part = parts[name]
        if tuple(part.shape) != spec.shape:
            yield f"{name}: expected shape {list(spec.shape)}, found {list(part.shape)}"
        if part.dtype != spec.dtype:
            yield f"{name}: expected {dtype_name(spec.dtype)}, found {dtype_name(part.dtype)}"
        if part.device != parts["codes"].device:
            yield f"{name}: expected on {parts['codes'].device} with the codes, found on {part.device}"
        if not part.is_contiguous():
            yield f"{name}: expected contiguous, found strides {list(part.stride())}"


def fingerprint(part: Tensor) -> int:
    """A hash of a small part's values, which the part keeps until `PackedWeight.copy_` changes them."""
    held = part.__dict__
    return held.get(_FINGERPRINT) or held.setdefault(_FINGERPRINT, hash(tuple(part.flatten().tolist())))


def row_runs(fmt: Format) -> Iterator[slice]:
    """The rows in runs of some 16M weights, which bounds scratch memory. Every layout can be cut between them."""
    step = max(1, 2**24 // (fmt.K * cpu.BAND_ROWS)) * cpu.BAND_ROWS
    return (slice(start, min(start + step, fmt.N)) for start in range(0, fmt.N, step))


def unstacked(core: Tensor, fmt: Format) -> Tensor:
    """The values of a weight without transforms, from those of its core."""
    return core.unflatten(0, (fmt.matrices, -1))[:, : fmt.N].contiguous() if fmt.matrices else core


def by_column(fmt: Format, by_group: Tensor) -> Tensor:
    """Scales or zero points in float32, in a shape that broadcasts to their codes'."""
    by_group = by_group.float()
    return by_group if fmt.groups == 1 else by_group[..., None].expand(-1, -1, fmt.group_width).flatten(1)[:, : fmt.K]


def affine_values(fmt: Format, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return family_of(fmt).levels(codes, by_column(fmt, zero_point)).mul_(by_column(fmt, scale))


@dataclass(frozen=True, eq=False)
class PackedWeight:
    format: Format
    parts: dict[str, Tensor]

    def __post_init__(self) -> None:
        for fault in part_faults(self.format, self.parts):
            raise ValueError(f"bad {self.format.label} weight: {fault}")

    @staticmethod
    def of(fmt: Format, tensors: Sequence[Tensor]) -> "PackedWeight":
        return PackedWeight(fmt, dict(zip(part_specs(fmt), tensors, strict=True)))

    @staticmethod
    def build(
        fmt: Format, device: torch.device, affine: Callable[[slice], Unpacked], **extra: Tensor
    ) -> "PackedWeight":
        """Packs what `affine` gives for each run of the core's rows. `extra` has the parts that no layout arranges."""
        layout = LAYOUTS[fmt.layout]
        specs = layout.specs(fmt.core)
        parts = {name: torch.empty(spec.shape, dtype=spec.dtype, device=device) for name, spec in specs.items()}
        filled = dict.fromkeys(specs, 0)
        for rows in row_runs(fmt.core):
            runs = layout.pack(fmt.core, *(t.to(device) for t in affine(rows)))
            for name, (_, _, axis) in specs.items():
                if axis is None:
                    parts[name].copy_(runs[name])
                else:
                    parts[name].narrow(axis, filled[name], runs[name].shape[axis]).copy_(runs[name])
                    filled[name] += runs[name].shape[axis]
        return PackedWeight(fmt, parts | {name: part.to(device) for name, part in extra.items()}).settled()

    @staticmethod
    def blank(fmt: Format, device: torch.device) -> "PackedWeight":
        """Its values mean nothing, but its column scales are ones."""
        fmt = replace(fmt, layout=resident_layout(device))
        return PackedWeight(
            fmt,
            {
                name: torch.ones(shape, dtype=dtype, device=device)
                for name, (shape, dtype, _) in part_specs(fmt).items()
            },
        )

    @property
    def device(self) -> torch.device:
        return self.parts["codes"].device

    @property
    def tensors(self) -> list[Tensor]:
        return [self.parts[name] for name in part_specs(self.format)]

    @property
    def extras(self) -> dict[str, Tensor]:
        """The parts that no layout arranges."""
        return {name: self.parts[name] for name in _specs_of_no_layout(self.format)}

    def settled(self) -> "PackedWeight":
        """Waits for writes to the parts. Kernels fetch weights while the kernel before them still runs."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
        return self

    def affine(self, rows: slice | Tensor) -> Unpacked:
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(self.format.core.N), device=self.device)
        return LAYOUTS[self.format.layout].unpack(self.format.core, self.parts, rows)

    def to(self, device: torch.device, layout: LayoutName | None = None) -> "PackedWeight":
        """The same codes on another device, repacked into its resident layout unless one is named."""
        fmt = replace(self.format, layout=layout or resident_layout(device))
        if device.type == "meta":
            return PackedWeight.blank(fmt, device)
        source = self
        if fmt == self.format or device.type == "cuda":  # A GPU unpacks faster too.
            source = PackedWeight(self.format, {name: part.to(device) for name, part in self.parts.items()})
        return source.settled() if fmt == self.format else PackedWeight.build(fmt, device, source.affine, **self.extras)

    def clone(self) -> "PackedWeight":
        return PackedWeight(self.format, {name: part.clone() for name, part in self.parts.items()}).settled()

    def copy_(self, source: "PackedWeight") -> None:
        """Overwrites the parts where they lie, so that CUDA graphs that read them see the new values."""
        for name, part in self.parts.items():
            part.copy_(source.parts[name])
            vars(part).pop(_FINGERPRINT, None)
        self.settled()

    def core(self, dtype: torch.dtype) -> Tensor:
        fmt = self.format.core
        core = torch.empty(fmt.N, fmt.K, dtype=dtype, device=self.device)
        for rows in row_runs(fmt):
            core[rows] = affine_values(fmt, *self.affine(rows))
        return core

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The float weight in its format's shape, in plain PyTorch."""
        if not transforms.specs(self.format):
            return unstacked(self.core(dtype), self.format)
        return transforms.restore(self.core(torch.float32), self.format, self.parts).to(dtype).contiguous()
