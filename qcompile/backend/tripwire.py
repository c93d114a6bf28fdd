"""Notices writes to a float weight, including those that leave `_version` alone (`.data`, fused optimizers).

Storage that is marked copy-on-write loses the mark when anything asks for a pointer that it could write through, and
since nothing else shares it, no copy is made. A lost mark is only a suspicion, which a checksum settles.
"""

import contextlib
from pathlib import Path

import torch
from torch import Tensor

is_armed = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def _is_private_file_mapping(address: int) -> bool:
    with contextlib.suppress(FileNotFoundError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, permissions, _, _, inode, *_ = line.split()
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return permissions.endswith(b"p") and inode != b"0"
    return False


def rehome(weight: Tensor) -> None:
    """Moves a weight that still lies in its checkpoint's mapping, which cannot be armed, into ordinary memory."""
    storage = weight.untyped_storage()
    if weight.is_cpu and not storage.resizable() and _is_private_file_mapping(storage.data_ptr()):
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.data.clone()


def arm(weight: Tensor) -> None:
    """Memory that NumPy or another process can reach stays unarmed, and so is checksummed on every call."""
    storage = weight.untyped_storage()
    if storage.resizable() and not (weight.is_cpu and storage.is_shared()):
        with contextlib.suppress(RuntimeError):  # an allocator whose memory cannot be copy-on-write
            torch._lazy_clone(weight.detach())


def checksum(weight: Tensor) -> Tensor:
    """For each row, the sum of its bit patterns times random 64-bit factors."""
    bits = torch.atleast_2d(weight.detach()).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.itemsize])
    seeded = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, bits.shape[1:], generator=seeded, device="cpu").to(weight.device) | 1
    run = max(1, (2**18 if weight.is_cpu else 2**24) // bits.shape[1])
    return torch.cat([(rows * factors).sum(1) for rows in bits.split(run)])
