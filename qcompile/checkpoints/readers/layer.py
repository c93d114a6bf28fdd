"""One layer of a checkpoint as a reader sees it, and what the readers share."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import regex
import torch
from torch import Tensor, nn

from qcompile.checkpoints.files import CheckpointError, Tensors
from qcompile.formats.bits import ceil_div, unpack_bits
from qcompile.formats.format import FLOAT_DTYPES, PER_ROW, Format, dtype_name
from qcompile.formats.packed import PackedWeight, resident_layout

Settings = Mapping[str, Any]
Codes = Callable[[slice], Tensor]  # gives some rows, unpacked


@dataclass
class StoredLayer:
    tensors: Tensors
    prefix: str  # of its tensors' names
    N: int
    K: int
    device: torch.device
    module: nn.Module | None = None
    parent: nn.Module | None = None
    taken: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.prefix.removesuffix(".")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def matches(self, pattern: str) -> bool:
        """Whether a checkpoint's regular expression matches the start of its name."""
        try:
            return bool(regex.match(pattern, self.name, timeout=1))
        except (regex.error, TimeoutError) as error:
            raise ValueError(f"the pattern {pattern!r}: {error}") from error

    def where(self, name: str) -> str:
        near = (entry.file for key, entry in self.tensors.items() if key.startswith(self.prefix))
        return str(self.tensors.get(self.prefix + name) or f"{next(near, 'the checkpoint')}, {self.prefix}{name}")

    def fault(self, name: str, what: str) -> CheckpointError:
        return CheckpointError(f"{self.where(name)}: {what}")

    def peek(self, name: str) -> Tensor:
        if name not in self:
            raise self.fault(name, "it is missing")
        return self.tensors[self.prefix + name].read()

    def take(self, name: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """A tensor of one of these dtypes and shapes, on the device."""
        tensor = self.peek(name)
        if tensor.dtype not in dtypes or tuple(tensor.shape) not in shapes:
            wanted = f"{' or '.join(map(dtype_name, dtypes))} {' or '.join(str(list(each)) for each in shapes)}"
            raise self.fault(name, f"expected {wanted}, found {dtype_name(tensor.dtype)} {list(tensor.shape)}")
        self.taken.add(self.prefix + name)
        return tensor.to(self.device)

    def floats(self, name: str, *shapes: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOAT_DTYPES) -> Tensor:
        tensor = self.take(name, dtypes, *shapes)
        if not tensor.float().isfinite().all():
            raise self.fault(name, "it holds NaN or infinite values")
        return tensor

    def e4m3_codes(self, name: str) -> Tensor:
        codes = self.take(name, [torch.float8_e4m3fn], (self.N, self.K)).view(torch.uint8)
        if (codes & 127).amax() == 127:
            raise self.fault(name, "it holds NaN")
        return codes

    def ignore(self, *names: str) -> None:
        self.taken |= {self.prefix + name for name in names}

    def groups(self, group_size: int) -> int:
        if type(group_size) is not int or (group_size < 1 and group_size != PER_ROW):
            raise ValueError(f"group_size is a positive number or -1; got {group_size!r}")
        return 1 if group_size == PER_ROW else ceil_div(self.K, group_size)

    def order(self, name: str, group_size: int) -> Tensor | None:
        """The columns sorted by their group, if a tensor of this name gives them other groups than the usual."""
        if name not in self:
            return None
        found = self.take(name, [torch.int32, torch.int64], (self.K,))
        usual = torch.arange(self.K, device=self.device) // (self.K if group_size == PER_ROW else group_size)
        if torch.equal(found.long(), usual) or (found == -1).all():
            return None
        groups, order = found.long().sort(stable=True)
        if not torch.equal(groups, usual):
            raise self.fault(name, f"expected groups 0 to {int(usual[-1])} of {group_size} columns each, found others")
        return order.int()

    def build(
        self, bits: int, group_size: int, codes: Codes, scale: Tensor, zero_point: Tensor | int = 0,
        order: Tensor | None = None, **coding: Any,
    ) -> PackedWeight:  # fmt: skip
        """`scale` and `zero_point` broadcast to `[N, groups]`."""
        zero = zero_point if isinstance(zero_point, Tensor) else scale.new_full((), zero_point, dtype=torch.uint8)
        if not (scale.isfinite().all() and zero.isfinite().all()):
            raise ValueError("its scales or zero points come out infinite")
        group_size = PER_ROW if group_size >= self.K and (group_size > self.K or group_size % 32) else group_size
        fmt = Format(bits, self.N, self.K, group_size, resident_layout(self.device), scale.dtype, zero.dtype, **coding)
        scale, zero = (each.expand(self.N, fmt.groups) for each in (scale, zero))
        if order is None:
            return PackedWeight.build(fmt, self.device, lambda rows: (codes(rows), scale[rows], zero[rows]))
        fmt, extra = replace(fmt, permuted=True), {"permutation": order}
        return PackedWeight.build(
            fmt, self.device, lambda rows: (codes(rows)[:, order], scale[rows], zero[rows]), **extra
        )


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` values of each row of int32 words, which is one stream of bits, lowest first."""
    return unpack_bits(words.clone(memory_format=torch.contiguous_format).view(torch.uint8), bits)[:, :count]


def words_for(count: int, bits: int) -> int:
    return ceil_div(count * bits, 32)


def offset_binary(codes: Tensor, bits: int = 8) -> Tensor:
    """Signed int8 codes as unsigned ones, whose zero is `2 ** (bits - 1)`."""
    return codes.view(torch.uint8) + 2 ** (bits - 1)


def require(settings: Settings, key: str, *allowed: object, default: object = None) -> Any:
    """A setting, whose other values are variants that are not read. Case does not count."""
    given = default if settings.get(key) is None else settings[key]
    found = given.lower() if isinstance(given, str) else given
    if not any(type(found) is type(each) and found == each for each in allowed):
        raise ValueError(f"{key}={given!r} is not read; qcompile reads {', '.join(map(repr, allowed))}")
    return found
