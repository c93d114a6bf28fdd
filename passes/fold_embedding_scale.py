"""Takes a constant factor into the embedding before it.

    mul(qcompile.embedding(index, parts), c)  ->  qcompile.embedding(index, parts, scale=c)

`c` is a number, or a tensor of one value and no axes that needs no gradient, such as a buffer.
"""

from torch import Tensor
from torch.fx import Node

from qcompile import ops
from qcompile.plan.program import Fusion, Program, arguments, aten, is_pure, value

KIND = "embedding scale"


def _nodes_between(first: Node, last: Node) -> list[Node]:
    nodes = []
    while (first := first.next) is not last:
        nodes.append(first)
    return nodes


def _is_constant(program: Program, node: Node) -> bool:
    if node in program.weights:
        return not (program.trainable and program.weights[node].tensor.requires_grad)
    if node.op == "placeholder":
        return not (program.trainable and node.meta.get("requires_grad", True))
    return node.op == "get_attr" or (is_pure(node) and all(_is_constant(program, n) for n in node.all_input_nodes))


def _refusal(program: Program, lookup: Node, product: Node, factor: object) -> str | None:
    if len(lookup.users) > 1:
        return "the unscaled rows have a second reader"
    if not all(
        is_pure(node) or node.op == "get_attr" or "assert" in node.name for node in _nodes_between(lookup, product)
    ):
        return "an op between the two may change the indices"
    if value(product).dtype != value(lookup).dtype:
        return "the factor changes the dtype"
    if isinstance(factor, int | float):
        return None
    if not isinstance(factor, Node) or not isinstance(value(factor), Tensor) or value(factor).ndim:
        return "the factor is not a single constant"
    if value(factor).device != value(lookup).device:
        return "the factor is on another device"
    return None if _is_constant(program, factor) else "the factor may need a gradient"


def fold_embedding_scale(program: Program) -> None:
    recipes = program.recipes_by_codes()
    for lookup in program.calls(ops.embedding):
        given = arguments(lookup)
        product = next((user for user in lookup.users if user.target in (aten.mul.Tensor, aten.mul.Scalar)), None)
        if product is None or given["scale"] != 1 or given["scale_tensor"] is not None:
            continue
        factor = product.args[product.args[0] is lookup]
        refusal = _refusal(program, lookup, product, factor)
        program.fusions.append(Fusion(KIND, recipes[given["parts"][0]].name, refusal))
        if refusal is None:
            scale = (1.0, factor) if isinstance(factor, Node) else (float(factor),)  # type: ignore[arg-type]
            program.replace(product, program.insert(product, ops.embedding, *lookup.args[:4], *scale))
