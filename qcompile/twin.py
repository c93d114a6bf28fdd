"""The float weights of a dequantized twin. Where the quantized weight rounds its inputs, so does its twin."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qcompile.formats.format import MIXED_COLUMNS
from qcompile.formats.inputs import rounded
from qcompile.formats.transforms import mix, scale_columns
from qcompile.weight import QuantizedWeight

# Each product's name for its input, and that argument's place. The weight comes next.
PRODUCTS: dict[Any, tuple[str, int]] = {
    **dict.fromkeys([F.linear, torch.matmul, torch.mm, Tensor.matmul, Tensor.mm], ("input", 0)),
    **dict.fromkeys([torch.addmm, Tensor.addmm], ("mat1", 1)),
}
VIEWS = {Tensor.t, Tensor.T.__get__, Tensor.mT.__get__, Tensor.transpose, Tensor.permute}  # type: ignore[attr-defined]


class RoundingWeight(nn.Parameter):
    """Rounds each row that it multiplies to `input_dtype`. Gradients pass straight through the rounding."""

    input_dtype: torch.dtype
    columns: Tensor | None = None  # the row is rounded with these column scales applied
    mixed = False

    def _like(self, other: Tensor) -> Tensor:
        other = other.as_subclass(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = super().__deepcopy__(memo)
        vars(twin).update(vars(self))
        return twin

    def _rounded(self, x: Tensor) -> Tensor:
        if self.columns is None:
            return rounded(x, self.input_dtype)
        columns = self.columns.to(x.device)
        values = rounded(scale_columns(x.float(), columns, self.mixed), self.input_dtype)
        return ((mix(values) * MIXED_COLUMNS if self.mixed else values) / columns).to(x.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            if func in PRODUCTS:
                name, place = PRODUCTS[func]
                holder, key = (kwargs, name) if name in kwargs else (args, place)
                x = holder[key]
                if not isinstance(x, RoundingWeight):
                    weight = next(each for each in (*args, *kwargs.values()) if isinstance(each, RoundingWeight))
                    holder[key] = weight._rounded(x.detach()) + (x - x.detach())
            result = func(*args, **kwargs)
            return args[0]._like(result) if func in VIEWS else result


class RoundsToInt8(RoundingWeight):
    input_dtype = torch.int8


class RoundsToFp8(RoundingWeight):
    input_dtype = torch.float8_e4m3fn


def twin_weight(weight: QuantizedWeight) -> nn.Parameter:
    kinds = {kind.input_dtype: kind for kind in (RoundsToInt8, RoundsToFp8)}
    dtype = weight.format.input_dtype
    twin = (nn.Parameter if dtype is None else kinds[dtype])(weight.dequantize(), requires_grad=False)
    if isinstance(twin, RoundingWeight) and weight.format.column_scaled:
        twin.columns, twin.mixed = weight.packed.parts["column_scale"].clone(), weight.format.mixed
    return twin
