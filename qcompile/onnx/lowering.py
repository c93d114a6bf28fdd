"""Puts modules that trace to ONNX nodes in the place of a program's quantized ops."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from qcompile import ops
from qcompile.formats import transforms
from qcompile.formats.packed import unstacked
from qcompile.formats.stacks import Choice, rows_of
from qcompile.kernels.fusion import Epilogue, Norm
from qcompile.onnx.weights import Target, Weights
from qcompile.ops.stacked_linear import by_rows
from qcompile.plan.execution import packed_operands
from qcompile.plan.program import Program, Recipe, arguments, aten, is_pure, value


def _normed(x: Tensor, norm: str | None = None, eps: float = 0.0, **rest: Any) -> Tensor:
    if norm is None:
        return x
    _, _, gain, shift, plus_one = Norm(norm, eps, **rest)
    gain = gain + 1 if gain is not None and plus_one else gain
    y = F.rms_norm(x, x.shape[-1:], gain, eps) if norm == "rms" else F.layer_norm(x, x.shape[-1:], gain, None, eps)
    return y if shift is None else y + shift


def _is_size_arithmetic(node: Node) -> bool:
    return node.op == "call_function" and isinstance(value(node), torch.SymInt | torch.SymBool | int)


def _add_norm(x: Tensor, residual: Tensor, **norm: Any) -> Tensor:
    return residual + _normed(x, **norm)


class _Lowered(nn.Module):
    """Takes the name of the op that it stands for, and that op's other arguments."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, op: str, **given: Any) -> Any:
        return getattr(self, op)(**given)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        return self.fused_linear(x, [] if bias is None else [bias])[0]

    def fused_linear(self, x: Tensor, biases: list[Tensor], is_scaled: bool = False, **settings: Any) -> list[Tensor]:
        epilogue = Epilogue(*(settings.pop(field, None) for field in Epilogue._fields))
        ys = self.weights(_normed(x, **settings), is_scaled)
        return epilogue.apply([y + bias for y, bias in zip(ys, biases, strict=True)] if biases else ys)

    def embedding(self, index: Tensor, dtype: torch.dtype, scale: float, scale_tensor: Tensor | None) -> Tensor:
        rows, factor = self.weights.embed(index).to(dtype), scale if scale_tensor is None else scale_tensor
        return rows if scale_tensor is None and scale == 1 else rows * factor

    def stacked_linear(self, x: Tensor, choice: Tensor | None, form: str) -> Tensor:
        """ONNX has no grouped product, so each row looks up its own matrix."""
        fmt = self.weights.before.format

        def product(rows: Tensor, chosen: Choice) -> Tensor:
            matrices = self.weights.core.rows(rows_of(fmt, chosen.indices(rows.shape[0], fmt.matrices)))
            return (matrices @ rows[..., None])[..., 0]

        return by_rows(product, x, torch.arange(fmt.matrices) if choice is None else choice, form)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        identity = torch.eye(self.weights.before.format.K, dtype=self.weights.core.target.dtype)
        return unstacked(self.weights(identity)[0].T, self.weights.before.format).to(dtype)


def _gain_with_scales(program: Program, recipe: Recipe, given: dict[str, Any]) -> Tensor | None:
    """A norm's gain times the column scales that follow it, which saves an operator."""
    fmt, gain = recipe.format, program.weights.get(given.get("gain"))  # type: ignore[arg-type]
    if gain is None or given["shift"] is not None or list(transforms.specs(fmt)) != ["column_scale"] or fmt.mixed:
        return None
    return ((gain.tensor.float() + given["plus_one"]) * recipe.pack().parts["column_scale"]).to(gain.tensor.dtype)


def lower(program: Program, target: Target) -> GraphModule:
    """The program's module, with no qcompile op left, and no weight that it has packed."""
    recipes = program.recipes_by_codes()
    names: dict[object, str] = {}
    nodes = list(program.calls(ops.linear, ops.fused_linear, ops.stacked_linear, ops.embedding, ops.dequantize))

    def read_by(node: Node) -> tuple[Recipe, ...]:
        return tuple(recipes[parts[0]] for _, parts in packed_operands(node))

    tables = {read_by(node) for node in nodes if node.target in (ops.embedding, ops.stacked_linear)}
    for node in nodes:
        if (read := read_by(node)) not in names:
            names[read] = re.sub(r"\W", "_", f"{read[0].name.removesuffix('.weight')}_{len(names)}")
            weights = Weights([each.pack() for each in read], target, read in tables)
            program.module.add_submodule(names[read], _Lowered(weights))
        given = {key: each for key, each in arguments(node).items() if key not in ("parts", "format", "formats")}
        with program.graph.inserting_before(node):
            if (gain := _gain_with_scales(program, read[0], given)) is not None:
                program.module.register_buffer(f"{node.name}_gain", gain)
                given |= {"gain": program.graph.get_attr(f"{node.name}_gain"), "plus_one": False, "is_scaled": True}
            call = program.graph.call_module(names[read], (node.target._opname,), given)  # type: ignore[union-attr]
        program.replace(node, call)
    for node in program.calls(aten._assert_scalar.default, aten._assert_tensor_metadata.default):
        program.erase(node)  # ONNX has no assertions.
    program.graph.eliminate_dead_code(lambda node: not (is_pure(node) or _is_size_arithmetic(node)))
    for node in program.calls(ops.add_norm):
        node.target = _add_norm
    for node in (node for parts in program.parts.values() for node in parts if not node._erased):
        program.graph.erase_node(node)
    for node in (node for parts in program.parts.values() for node in parts):
        delattr(program.module, str(node.target))
    program.parts = {}
    return program.bind()
