"""Tensors that hold no floats of their own. An op that has no quantized form reads a temporary copy; a write raises."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_map_only


class Coded(Tensor):
    def decoded(self) -> Tensor:
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.decoded().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.decoded().numpy(force=force)
        array.flags.writeable = False
        return array


def _wrapper(kind: type, sizes: Any, strides: Any, offset: Any, dtype: Any, device: torch.device) -> Any:
    with torch.inference_mode(False):  # or it could not be a view of a weight
        return Tensor._make_wrapper_subclass(kind, sizes, strides, offset, dtype=dtype, device=device)


def wrapper(kind: type, shape: tuple[int, ...], transposed: bool, dtype: Any, device: torch.device) -> Any:
    """A tensor with no memory that lies as contiguous matrices of that shape do, or as their transposes."""
    axes = list(zip(shape, make_contiguous_strides_for(shape), strict=True))
    sizes, strides = zip(*axes[:-2], *(axes[-2:][::-1] if transposed else axes[-2:]), strict=True)
    return _wrapper(kind, sizes, strides, 0, dtype, device)


class ReadOnly(Coded):
    """What is made of a weight without copying it. It refuses writes, since they would never reach the weight."""

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded())

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return on_floats(func, args, kwargs or {})


class DecodedView(ReadOnly):
    floats: Tensor

    @staticmethod
    def __new__(cls, floats: Tensor) -> "DecodedView":
        view = _wrapper(cls, floats.shape, floats.stride(), floats.storage_offset(), floats.dtype, floats.device)
        view.floats = floats
        return view

    def decoded(self) -> Tensor:
        return self.floats


def read_only(what: object) -> RuntimeError:
    return RuntimeError(
        f"a quantized weight cannot be edited in place ({what}). Edit the floats that qcompile.dequantize gives, "
        "and quantize again or pass them to the weight's copy_"
    )


def on_floats(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves `to` and such whole
        return result
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = given.get(argument.name)
            if any(isinstance(item, Coded) for item in (value if isinstance(value, list | tuple) else [value])):
                raise read_only(func)
    args, kwargs = tree_map_only(Coded, lambda each: each.decoded(), (args, kwargs))
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, DecodedView, result) if func.is_view and not is_fake(args[0]) else result
