"""A kernel launch as a value, so that it can be chosen, compiled and inspected for a card that is not present."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from qcompile.kernels import routines


class Card(NamedTuple):
    capability: int  # 90 for sm_90; 0 where only the portable kernels run (the interpreter, ROCm)
    multiprocessors: int
    shared_bytes: int  # the most that one block may use

    @property
    def chains(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def has_ptx(self) -> bool:
        return self.capability > 0

    @property
    def has_wgmma(self) -> bool:
        return self.capability == 90


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(0, 1, 64 * 1024)
    found: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(0, found.multi_processor_count, found.shared_memory_per_block)
    return Card(10 * found.major + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]  # the first is a tensor, or a tuple of them
    options: dict[str, Any]  # Triton's launch options

    def run(self) -> None:
        first = self.arguments[0][0] if isinstance(self.arguments[0], tuple) else self.arguments[0]
        launch = functools.partial(self.kernel[self.grid], **self.options, enable_fp_fusion=True)
        with torch.cuda.device(first.get_device()), torch._C._DisableTorchDispatch():  # Triton uses the current device.
            compiled = launch(*self.arguments)  # None in the interpreter
        if watcher := routines.WATCHER.get():
            watcher.launches.append((compiled[(*self.grid, 1, 1)[:3]] if compiled else launch, self.arguments))


def checks(wanted: bool) -> dict[str, bool]:
    """The launch options that keep a kernel's own assertions, and add no others."""
    return {"debug": wanted, "sanitize_overflow": False}


class Constants:
    """A record of settings as one constexpr argument, whose fields Triton code reads as constants.

    The fields of its `decoding` count as its own.
    """

    def __init__(self, record: Any) -> None:
        fields = record._asdict()
        fields |= fields.pop("decoding")._asdict() if "decoding" in fields else {}
        self._text = "_".join(map(str, (type(record).__name__, *fields.values())))  # keys Triton's cache on disk
        for name, value in fields.items():  # The interpreter runs kernels as Python, where `is None` must hold.
            setattr(self, name, value if triton.knobs.runtime.interpret else tl.constexpr(value))

    def __repr__(self) -> str:
        return self._text


constants = functools.lru_cache(maxsize=None, typed=True)(Constants)
