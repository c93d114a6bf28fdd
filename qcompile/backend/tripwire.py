"""Notices writes to a float weight, including those that leave `_version` alone (`.data`, fused optimizers).

Storage that is marked copy-on-write loses the mark when anything asks for a pointer that it could write through, and
since nothing else shares it, no copy is made. A lost mark is only a suspicion, which a checksum settles.

On a GPU, the ops that write a list of tensors (`_foreach_add_`, fused optimizers) do so through read-only pointers. So
once a weight there is watched, a step before each of those ops asks for the writable ones.
"""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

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


def _trip_first(op: OpOverload, written: list[tuple[int, str]], keys: Any, *args: Any, **kwargs: Any) -> Any:
    for place, name in written:
        for tensor in args[place] if place < len(args) else kwargs[name]:
            if tensor.layout == torch.strided and is_armed(tensor):
                tensor.data_ptr()
    return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)


@functools.cache
def watch_list_writes() -> torch.library.Library:
    """Every call passes `BackendSelect`, where these ops have no kernel. The steps last as long as the result."""
    library = torch.library.Library("aten", "IMPL")
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith(("aten::_foreach_", "aten::_fused_", "aten::_amp_foreach_", "aten::split_")):
            lists = (each for each in enumerate(schema.arguments) if each[1].type.kind() == "ListType")
            if written := [(place, argument.name) for place, argument in lists if argument.is_write]:
                op = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
                library.impl(op, functools.partial(_trip_first, op, written), "BackendSelect", with_keyset=True)
    return library


def arm(weight: Tensor) -> None:
    """Memory that NumPy or another process can reach stays unarmed, and so is checksummed on every call."""
    storage = weight.untyped_storage()
    if not weight.is_cpu:
        watch_list_writes()
    if storage.resizable() and not (weight.is_cpu and storage.is_shared()):
        with contextlib.suppress(RuntimeError):  # an allocator whose memory cannot be copy-on-write
            torch._lazy_clone(weight.detach())


def checksum(weight: Tensor) -> Tensor:
    """For each row, the sum of its bit patterns times random 64-bit factors."""
    rows = torch.atleast_2d(weight.detach()).flatten(0, -2)
    bits = rows.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.itemsize])
    seeded = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, bits.shape[1:], generator=seeded, device="cpu").to(weight.device) | 1
    run = max(1, (2**18 if weight.is_cpu else 2**24) // bits.shape[1])
    return torch.cat([(rows * factors).sum(1) for rows in bits.split(run)])
