"""Folds the other spellings of a lookup in an `nn.Embedding`'s weight into `embedding`.

W[index], index_select(W, 0, index)  ->  embedding(W, index)

Other matrices that are read this way hold biases and the like, which are left alone.
"""

import torch
from torch.fx import Node

from qcompile.plan.program import Program, arguments, aten, value
from qcompile.plan.uses import is_declared_table
from qcompile.plan.views import weight_view


def _index(program: Program, node: Node) -> Node | None:
    given, rows = arguments(node), len(value(node.all_input_nodes[0]))
    if node.target is aten.index_select.default:
        return given["index"] if given["dim"] in (0, -2) and value(given["index"]).ndim else None
    index, *others = given["indices"]
    if others or value(index).dtype not in (torch.int32, torch.int64) or value(index).device != value(node).device:
        return None
    is_negative = program.insert(node, aten.lt.Scalar, index, 0, val=value(index) < 0)
    from_the_end = program.insert(node, aten.add.Tensor, index, rows, val=value(index) + rows)
    return program.insert(node, aten.where.self, is_negative, from_the_end, index, val=value(index).clone())


def fold_lookup(program: Program) -> None:
    for node in program.calls(aten.index.Tensor, aten.index_select.default):
        view = weight_view(program, node.args[0])
        if view and is_declared_table(program.weights[view.source]) and (index := _index(program, node)):
            program.replace(node, program.insert(node, aten.embedding.default, node.args[0], index))
