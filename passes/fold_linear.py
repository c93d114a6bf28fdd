"""Folds every spelling of a product with a weight into `linear(x, W, bias)`, where `W` may be a parameter's transpose.

    mm(x, V), matmul(x, V), einsum("...k,kn->...n", x, V)   ->  linear(x, t(V))
    addmm(bias, x, V)                                       ->  linear(x, t(V), bias)
    mm(W, x), matmul(W, x), mv(W, x)                        ->  linear(x.mT, W).mT
    linear(x, W[start:end], bias)                           ->  linear(x, W)[..., start:end] + bias

A bias that is not one value for each output becomes a separate `add`. Scaled `addmm`s are declined.
"""

from dataclasses import dataclass

from torch.fx import Node

from qcompile.passes.matching import piece
from qcompile.plan.program import Program, arguments, aten, same_shape, value
from qcompile.plan.stacks import stack_view
from qcompile.plan.views import flips, weight_view

PRODUCTS = (aten.mm.default, aten.matmul.default, aten.linalg_matmul.default, aten.mv.default)


@dataclass(frozen=True)
class Product:
    x: Node
    matrix: Node
    transposed: bool  # the matrix is `[K, N]`
    bias: Node | None = None
    columns: bool = False  # `x` and the result hold their vectors as columns


def _match_einsum(program: Program, node: Node) -> Product | str:
    equation, operands = arguments(node)["equation"].replace(" ", ""), arguments(node)["tensors"]
    given, arrow, result = equation.partition("->")
    if arrow and len(operands) == 2:
        pairs = list(zip(given.split(","), operands, strict=True))
        for (x_axes, x), (axes, matrix) in (pairs, pairs[::-1]):
            if not weight_view(program, matrix) or len(axes) != 2 or x_axes[-1:] not in tuple(axes):
                continue
            summed, kept = x_axes[-1], axes.replace(x_axes[-1], "")
            letters = (x_axes + kept).replace(".", "")
            is_product = kept and len(set(letters)) == len(letters) and result == x_axes[:-1] + kept
            if is_product and value(x).shape[-1] == value(matrix).shape[axes.index(summed)]:  # einsum also broadcasts
                return Product(x, matrix, axes[0] == summed)
    return f"its einsum {equation!r} is not a product over the input's last axis"


def _match(program: Program, node: Node) -> Product | str:
    if node.target is aten.einsum.default:
        return _match_einsum(program, node)
    given = arguments(node)
    if node.target is aten.linear.default:
        return Product(given["input"], given["weight"], False, given["bias"])
    if node.target is aten.addmm.default:
        if not all(isinstance(given[key], int | float) and given[key] == 1 for key in ("alpha", "beta")):
            return f"its addmm is scaled (alpha={given['alpha']}, beta={given['beta']})"
        bias, left, right = given["self"], given["mat1"], given["mat2"]
    else:
        bias, (left, right) = None, given.values()
    if weight_view(program, right) or not weight_view(program, left):
        return Product(left, right, True, bias)
    return Product(right, left, False, bias, columns=value(right).ndim > 1)


def _transpose(program: Program, node: Node, matrix: Node) -> Node:
    if flips(matrix) and isinstance(source := matrix.args[0], Node):
        return source
    return program.insert(node, aten.t.default, matrix, val=value(matrix).t())


def add_bias(program: Program, node: Node, y: Node, bias: Node) -> Node:
    if value(bias).dtype != (dtype := value(node).dtype):  # autocast would have cast it
        bias = program.insert(node, aten.to.dtype, bias, dtype, val=value(bias).to(dtype))
    return program.insert(node, aten.add.Tensor, y, bias)


def _rewrite(program: Program, node: Node, product: Product) -> None:
    x, result, bias = product.x, value(node), product.bias
    weight = _transpose(program, node, product.matrix) if product.transposed else product.matrix
    fits = bias is None or (not product.columns and same_shape(value(bias).shape, value(weight).shape[:1]))
    if node.target is aten.linear.default and fits:
        return
    if product.columns:
        x = program.insert(node, aten.mT.default, x, val=value(x).mT)
        y = program.insert(node, aten.linear.default, x, weight, val=result.mT.contiguous())
        y = program.insert(node, aten.mT.default, y, val=value(y).mT)
        y = program.insert(node, aten.contiguous.default, y)
    else:
        y = program.insert(node, aten.linear.default, x, weight, bias if fits else None)
    if bias is not None and not fits:
        y = add_bias(program, node, y, bias)
    program.replace(node, y)


def _widen(program: Program, node: Node) -> None:
    """Attention over another sequence cuts one parameter into its projections."""
    x, weight, bias = arguments(node).values()
    if (rows := piece(weight, 0)) is None or not weight_view(program, rows.source):
        return
    whole = value(node).new_empty((*value(node).shape[:-1], len(value(rows.source))))
    y = program.insert(node, aten.linear.default, x, rows.source, val=whole)
    y = program.insert(node, aten.slice.Tensor, y, -1, rows.start, rows.end, val=whole[..., rows.start : rows.end])
    y = program.insert(node, aten.contiguous.default, y)
    program.replace(node, y if bias is None else add_bias(program, node, y, bias))


def fold_linear(program: Program) -> None:
    for node in program.calls(aten._assert_tensor_metadata.default):
        if weight_view(program, node.args[0]) or stack_view(program, node.args[0]):
            program.erase(node)  # It was true of the weight when it was traced, and would keep its floats alive.
    for node in program.calls(aten.linear.default):
        _widen(program, node)
    for node in program.calls(aten.linear.default, aten.addmm.default, aten.einsum.default, *PRODUCTS):
        if not any(weight_view(program, source) for source in node.all_input_nodes):
            continue
        product = _match(program, node)
        if isinstance(product, str):
            program.declined[node] = product
        elif weight_view(program, product.x) and weight_view(program, product.matrix):
            program.declined[node] = "it is multiplied by another parameter"
        elif weight_view(program, product.matrix):
            _rewrite(program, node, product)
