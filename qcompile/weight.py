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

from qcompile import chosen, ops
from qcompile.decoded import Coded, on_floats, read_only, wrapper
from qcompile.formats import transforms
from qcompile.formats.format import FLOAT_DTYPES, SCHEMES, Format, dtype_name
from qcompile.formats.packed import PackedWeight, fingerprint, part_specs
from qcompile.ops.linear import eager_linear
from qcompile.quantizers.columns import Columns
from qcompile.quantizers.rounding import check_finite, round_to_nearest

aten = torch.ops.aten
COLUMNS = "_qcompile_columns"  # on floats that are copied into a weight: the column scales that it is to take


class QuantizedWeight(Coded):
    """`[N, K]`, or `[K, N]` if `transposed`, or a stack of those. Each part is an attribute under its own name."""

    format: Format
    transposed: bool
    tensors: list[Tensor]  # the parts, in the order in which ops take them
    origin = 0  # while `torch.onnx.export` traces it, the real weight's key in `EXPORTING`
    lowered: dict[bool, Any]
    _flattened: tuple[list[str], tuple[Any, ...]]

    @staticmethod
    def __new__(
        cls,
        packed: PackedWeight,
        dtype: torch.dtype | None = None,
        transposed: bool = False,
        requires_grad: bool = False,
    ) -> "QuantizedWeight":
        if isinstance(packed, Tensor):  # accelerate calls a parameter's class as it would `nn.Parameter`
            return torch.nn.Parameter(packed, requires_grad)
        fmt = packed.format
        weight = wrapper(cls, fmt.shape, transposed, dtype, packed.device)
        vars(weight).update(packed.parts, format=fmt, transposed=transposed)
        # Every call of a compiled model reads these two, of each weight.
        weight.tensors, weight._flattened = packed.tensors, (list(part_specs(fmt)), (fmt.text, dtype, transposed))
        return weight

    def data_ptr(self) -> int:
        """That of the codes. Libraries take weights with equal pointers to be tied."""
        return self.tensors[0].data_ptr()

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
        return dense.mT.contiguous() if self.transposed else dense

    def decoded(self) -> Tensor:
        dense = ops.dequantize(self.tensors, self.format.text, self.dtype)
        return dense.mT if self.transposed else dense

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
        if onnx_flags._is_onnx_exporting and (result := _exported(func, args, kwargs)) is not NotImplemented:
            return result
        if func in _PACKED and (result := _PACKED[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func is Tensor.__setitem__ and isinstance(args[0], QuantizedWeight):
            raise read_only("item assignment")
        if func == Tensor.data.__set__ and isinstance(args[0], QuantizedWeight):  # type: ignore[attr-defined]
            return _become(*args)
        if func in _ASK_FOR_GRADIENTS and [*args[1:], *kwargs.values(), True][0]:
            raise RuntimeError(
                "a quantized weight cannot be trained. Train an adapter on it, such as peft's LoRA, "
                "or the floats that qcompile.dequantize gives"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _PACKED and (result := _PACKED[func](*args, **kwargs)) is not NotImplemented:
            return result
        if func in chosen.ORDERINGS and (flip := chosen.swaps_last_axes(args[0].ndim, *args[1:])) is not None:
            return return_and_correct_aliasing(func, args, kwargs, _view(args[0], flip))
        if func in _OWN and isinstance(args[0], QuantizedWeight):
            result = _OWN[func](*args, **kwargs)
            return return_and_correct_aliasing(func, args, kwargs, result) if func.is_view else result
        is_choice = func in chosen.CHOICES and args[0].ndim == 3 and not is_fake(args[0])
        if is_choice and (result := chosen.choose(func, *args)) is not NotImplemented:
            return result
        return on_floats(func, args, kwargs)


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


def _product(x: Any, weight: Any, transposed: bool, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, QuantizedWeight) or weight.transposed != transposed or weight.format.matrices:
        return NotImplemented
    if isinstance(x, Coded):
        return NotImplemented
    if bias is not None and bias.shape != (weight.format.N,):
        y = eager_linear(x, weight.tensors, weight.format.text, None)
        return y + bias.to(y.dtype)
    return eager_linear(x, weight.tensors, weight.format.text, bias)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, **out: Tensor) -> Any:
    return NotImplemented if out else _product(input, weight, False, bias)


def _matmul(input: Tensor, other: Any = None, *out_dtype: object, **others: object) -> Any:
    if out_dtype or others:
        return NotImplemented
    is_stacked = any(isinstance(each, QuantizedWeight) and each.ndim == 3 for each in (input, other))
    return chosen.stack_product(input, other) if is_stacked else _product(input, other, True)


def _grouped_mm(x: Tensor, stack: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    is_stack = isinstance(stack, QuantizedWeight) and stack.ndim == 3 and stack.transposed
    if not is_stack or x.ndim != 2 or bias is not None or out_dtype:
        return NotImplemented
    return ops.stacked_linear(x, stack.tensors, stack.format.text, offs, "groups")  # type: ignore[attr-defined]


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


def _become(weight: QuantizedWeight, source: Tensor) -> None:
    """For `weight.data = weight.data.to(...)`. torch itself would take the source's dtype and device, and no parts."""
    if not isinstance(source, QuantizedWeight):
        raise read_only("assigning floats to .data")
    with torch._C.DisableTorchFunctionSubclass():
        weight.data = source
    parts = {
        name: vars(source)[name] for name in (*source.packed.parts, "format", "transposed", "tensors", "_flattened")
    }
    for name in weight.packed.parts:
        delattr(weight, name)
    vars(weight).update(parts)


def _to_copy(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: object) -> Tensor:
    if dtype not in (None, *FLOAT_DTYPES):
        return weight.decoded().to(device=device, dtype=dtype)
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
        packed = round_to_nearest(source.mT if weight.transposed else source, fmt, columns)
    weight.packed.copy_(packed)
    return weight


_ASK_FOR_GRADIENTS = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]

# Calls that run on the packed parts, where the weight lies the right way round.
_PACKED: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    aten.linear.default: _linear,
    **dict.fromkeys(chosen.MATMULS, _matmul),
    torch._grouped_mm: _grouped_mm,
    aten._grouped_mm.default: _grouped_mm,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
}

# Calls that give a quantized weight back.
_OWN: dict[OpOverload, Callable[..., Tensor]] = {
    aten.detach.default: _view,
    aten.alias.default: _view,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
}
