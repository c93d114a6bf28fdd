"""Puts a quantized op in the place of each product with a stack that has a recipe. `plan/stacks.py` has the spellings.

bmm(W[choice], x), _grouped_mm(x, W.mT, ends), ...  ->  qcompile.stacked_linear(x, parts of W, choice, form)
"""

import torch
from torch.fx import Node

from qcompile import ops
from qcompile.passes.fold_linear import add_bias
from qcompile.passes.quantize_ops import borrow
from qcompile.plan.program import Program, aten, value
from qcompile.plan.stacks import StackProduct, choice_of, stack_product
from qcompile.plan.uses import slot_read


def _choice(program: Program, product: StackProduct) -> Node | None:
    """As it was when the matrices were taken."""
    if (selection := product.view.selection) is None:
        return product.ends
    choice, matrices = choice_of(selection), value(selection)
    if selection.target is aten.select.int:
        number = program.insert(selection, aten.full.default, [], choice, val=matrices.new_empty((), dtype=torch.int64))
        number.kwargs = {"dtype": torch.int64, "device": matrices.device}
        return number
    copy = program.insert(selection, aten.clone.default, choice, val=value(choice).clone())
    if selection.target is aten.index.Tensor:
        return copy
    return program.insert(selection, aten.flatten.using_ints, copy, val=value(copy).flatten())


def quantize_stacks(program: Program) -> None:
    for node in list(program.graph.nodes):
        product = None if node._erased else stack_product(program, node)
        recipe = product and program.recipes.get(slot_read(program, product.view.source, node))
        if not product or not recipe or recipe.transposed != product.view.transposed:
            continue
        parts, choice = program.parts_of(recipe, product.view.source), _choice(program, product)
        y = program.insert(node, ops.stacked_linear, product.x, parts, recipe.format.text, choice, product.form)
        if program.trainable and recipe.weight.tensor.requires_grad:
            y = borrow(
                program, node, y, *(None if each is product.bias else each for each in node.args), fixed=product.x
            )
        if product.bias is not None:
            y = add_bias(program, node, y, product.bias)
        program.replace(node, y)
