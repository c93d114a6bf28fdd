"""The tensor that stands in a model for a quantized weight. It has the float weight's shape and dtype, and no floats.

Linears and embeddings run on the packed parts. Any other read decodes a temporary copy. A write raises, except
`copy_`, which quantizes what it is given, so that `load_state_dict` works.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.onnx._internal.exporter import _flags as onnx_flags
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from qcompile import ops
from qcompile.formats import transforms
from qcompile.formats.format import FLOAT_DTYPES, SCHEMES, Format, dtype_name
from qcompile.formats.packed import PackedWeight, fingerprint, part_specs
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.rounding import check_finite, round_to_nearest

aten = torch.ops.aten
COLUMNS = "_qcompile_columns"  # on floats that are copied into a weight: the column scales that it is to take


class QuantizedWeight(Tensor):
    """`[N, K]`, or `[K, N]` if `transposed`. Each part is an attribute under its own name."""

    format: Format
    transposed: bool
    tensors: list[Tensor]  # the parts, in the order in which ops take them
    origin = 0  # while `torch.onnx.export` traces it, the real weight's key in `EXPORTING`
    lowered: dict[bool, Any]

    @staticmethod
    def __new__(cls, packed: PackedWeight, dtype: torch.dtype, transposed: bool = False) -> "QuantizedWeight":
        N, K = packed.format.N, packed.format.K
        shape, strides = ((K, N), (1, K)) if transposed else ((N, K), (K, 1))
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=packed.device)

    def __init__(self, packed: PackedWeight, dtype: torch.dtype, transposed: bool = False) -> None:
        self.format = packed.format
        self.transposed = transposed
        vars(self).update(packed.parts)
        # Every call of a compiled model reads these two, of each weight.
        self.tensors = packed.tensors
        self._flattened = list(part_specs(packed.format)), (packed.format.text, dtype, transposed)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight.of(self.format, self.tensors)

    @property
    def columns_key(self) -> tuple[int, ...] | None:
        """Equal for weights whose input transforms are."""
        return tuple(fingerprint(vars(self)[name]) for name in transforms.input_parts(self.format)) or None

    def dequantize(self) -> Tensor:
        """The float weight by the reference formula, with no kernel involved."""
        dense = self.packed.dequantize(self.dtype)
        return dense.T.contiguous() if self.transposed else dense

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format.label}, {list(self.shape)}, {dtype_name(self.dtype)}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        if not onnx_flags._is_onnx_exporting:  # `is_in_onnx_export` takes ten times as long
            return self._flattened
        if not is_fake(self.tensors[0]):
            EXPORTING[id(self)] = self
        return self._flattened[0], (*self._flattened[1], self.origin or id(self))

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: tuple[Any, ...], *_: object) -> "QuantizedWeight":
        text, dtype, transposed, *origin = context
        weight = QuantizedWeight(PackedWeight(Format.parse(text), parts), dtype, transposed)
        if origin:
            weight.origin, weight.lowered = origin[0], {}
        return weight

    def _stable_hash_for_caching(self) -> str:
        return str((self.__tensor_flatten__(), self.device, self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A resident layout can depend on the processor, so what is saved is the canonical one.
        packed = self.packed.to(self.device, "canonical")
        is_parameter = isinstance(self, torch.nn.Parameter)
        return SavedWeight, (packed.format.text, packed.parts, self.dtype, self.transposed, is_parameter)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = self.clone()
        return torch.nn.Parameter(twin, requires_grad=False) if isinstance(self, torch.nn.Parameter) else twin

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__setitem__ and isinstance(args[0], QuantizedWeight):
            raise _read_only("item assignment")
        if onnx_flags._is_onnx_exporting and (result := _exported(func, args, kwargs)) is not NotImplemented:
            return result
        if func in _PACKED and (result := _PACKED[func](*args, **kwargs)) is not NotImplemented:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _PACKED and (result := _PACKED[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func in _OWN and isinstance(args[0], QuantizedWeight):
            result = _OWN[func](*args, **kwargs)
            return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result
        if (
            result := func.decompose(*args, **kwargs)
        ) is not NotImplemented:  # inference mode leaves `to` and such whole
            return result
        return _on_floats(func, args, kwargs)


EXPORTING: weakref.WeakValueDictionary[int, QuantizedWeight] = weakref.WeakValueDictionary()


def _exported(func: Any, args: Any, kwargs: Any) -> Any:
    if not any(isinstance(each, QuantizedWeight) and each.origin for each in args):
        return NotImplemented
    from qcompile.onnx import plain  # which imports this module

    return plain.lower(func, args, kwargs)


def is_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(parameter, QuantizedWeight) for parameter in model.parameters())


class SavedWeight:
    """Builds a weight from what `torch.save` or `pickle` stored. Allow it to read such a file with `weights_only`."""

    def __new__(cls, text: str, parts: dict[str, Tensor], dtype: torch.dtype, transposed: bool, parameter: bool) -> Any:
        packed = PackedWeight(Format.parse(text), parts)
        weight = QuantizedWeight(packed.to(packed.device), dtype, transposed)
        return torch.nn.Parameter(weight, requires_grad=False) if parameter else weight


class _DecodedView(Tensor):
    """A view of a decoded copy. It refuses writes, since they would never reach the weight."""

    values: Tensor  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, values: Tensor) -> "_DecodedView":
        view = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=values.device
        )
        view.values = values
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values)

    def tolist(self) -> Any:
        return self.values.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.values.numpy(force=force)
        array.flags.writeable = False
        return array

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = func.decompose(*args, **kwargs or {})
        return _on_floats(func, args, kwargs or {}) if result is NotImplemented else result


def _read_only(what: object) -> RuntimeError:
    return RuntimeError(
        f"a quantized weight cannot be edited in place ({what}). Edit the floats that qcompile.dequantize gives, "
        "and quantize again or pass them to the weight's copy_"
    )


def _decoded(weight: QuantizedWeight | _DecodedView) -> Tensor:
    if isinstance(weight, _DecodedView):
        return weight.values
    dense = ops.dequantize(weight.tensors, weight.format.text, weight.dtype)
    return dense.T if weight.transposed else dense


def _on_floats(func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    ours = (QuantizedWeight, _DecodedView)
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    for argument in func._schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = given.get(argument.name)
            if any(isinstance(item, ours) for item in (value if isinstance(value, list | tuple) else [value])):
                raise _read_only(func)
    args, kwargs = tree_map_only(ours, _decoded, (args, kwargs))
    result = func(*args, **kwargs)
    return tree_map_only(Tensor, _DecodedView, result) if func.is_view and not is_fake(args[0]) else result


def _product(x: Any, weight: Any, transposed: bool, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, QuantizedWeight) or weight.transposed != transposed or isinstance(x, QuantizedWeight):
        return NotImplemented
    if bias is not None and bias.shape != (weight.format.N,):
        y = ops.linear(x, weight.tensors, weight.format.text, None)
        return y + bias.to(y.dtype)
    return ops.linear(x, weight.tensors, weight.format.text, bias)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **out: Tensor) -> Any:
    return NotImplemented if out else _product(input, weight, False, bias)


def _matmul(input: Tensor, other: Tensor, **out: Tensor) -> Any:
    return NotImplemented if out else _product(input, other, True)


def _addmm(bias: Tensor, x: Tensor, weight: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    return _product(x, weight, True, bias) if alpha == beta == 1 else NotImplemented


def _embedding(weight: Tensor, index: Tensor, *gradient_settings: object) -> Any:
    if not isinstance(weight, QuantizedWeight) or weight.transposed:
        return NotImplemented
    return ops.embedding(index, weight.tensors, weight.format.text, weight.dtype)


def _view(weight: QuantizedWeight, flip: bool = False) -> QuantizedWeight:
    view = QuantizedWeight(weight.packed, weight.dtype, weight.transposed != flip)
    if weight.origin:
        view.origin, view.lowered = weight.origin, weight.lowered
    return view


def _to_copy(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: object) -> Tensor:
    if dtype not in (None, *FLOAT_DTYPES):
        return _decoded(weight).to(device=device, dtype=dtype)
    moved = weight.packed.to(device or weight.device)
    # Even a cast must not share the parts: `copy_` on the result would write to this weight too.
    packed = moved.clone() if moved.device == weight.device else moved
    return QuantizedWeight(packed, dtype or weight.dtype, weight.transposed)


def _empty_like(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **rest: Any) -> Tensor:
    """For `to_empty`, a placeholder stays one."""
    if not weight.is_meta or dtype not in (None, weight.dtype):
        return torch.empty(weight.shape, dtype=dtype or weight.dtype, device=device or weight.device)
    return QuantizedWeight(PackedWeight.blank(weight.format, device or weight.device), weight.dtype, weight.transposed)


def _copy(weight: QuantizedWeight, source: Tensor, non_blocking: bool = False) -> QuantizedWeight:
    fmt = weight.format
    if isinstance(source, QuantizedWeight):
        packed = source.packed.to(weight.device, fmt.layout)
        if packed.format != fmt or source.transposed != weight.transposed:
            raise RuntimeError(f"cannot copy {source!r} into {weight!r}: their formats differ")
    elif fmt.permuted or fmt.scheme not in SCHEMES or not transforms.fit_fused_kernels(fmt):
        raise RuntimeError(f"cannot copy floats into {weight!r}: its format belongs to its present values")
    else:
        kept = Columns(weight.packed.parts.get("column_scale"))  # since other weights may share them
        columns = getattr(source, COLUMNS, kept) if fmt.column_scaled else kept
        source = source.to(weight.device, weight.dtype).expand(weight.shape)
        check_finite(source, "the copied tensor")
        packed = round_to_nearest(source.T if weight.transposed else source, fmt, columns)
    weight.packed.copy_(packed)
    return weight


# Calls that run on the packed parts, where the weight lies the right way round.
_PACKED: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    aten.linear.default: _linear,
    torch.matmul: _matmul,
    Tensor.matmul: _matmul,
    aten.matmul.default: _matmul,
    aten.mm.default: _matmul,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
}

# Calls that give a quantized weight back.
_OWN: dict[OpOverload, Callable[..., Tensor]] = {
    aten.detach.default: _view,
    aten.alias.default: _view,
    aten.t.default: lambda weight: _view(weight, True),
    aten.transpose.int: lambda weight, first, second: _view(weight, first % 2 != second % 2),
    aten.permute.default: lambda weight, order: _view(weight, order[0] % 2 == 1),
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
}
