"""Serves the remaining readers of a weight that `quantize` has already packed, and whose floats are gone.

op(W)  ->  op(qcompile.dequantize(parts of W))
"""

from qcompile import ops
from qcompile.formats.packed import part_specs
from qcompile.plan.program import Program, aten, op_name, value
from qcompile.weight import QuantizedWeight


def decode_other_readers(program: Program) -> None:
    for source, weight in program.weights.items():
        if not isinstance(weight.tensor, QuantizedWeight) or not source.users:
            continue
        recipe = program.recipes[weight.slots[0]]
        parts, fmt = program.parts_of(recipe, source), recipe.format
        for reader in list(source.users):  # `torch.export` has traced into the weight, down to its parts
            if op_name(reader) == "export.access_subclass_inner_tensor":
                program.replace(reader, parts[list(part_specs(fmt)).index(str(reader.args[1]))])
        if not source.users:
            continue
        first, dense = min(source.users), value(source)
        rows = dense.new_empty(fmt.shape)
        decoded = program.insert(first, ops.dequantize, parts, fmt.text, dense.dtype, val=rows)
        if recipe.transposed:
            decoded = program.insert(first, aten.mT.default, decoded, val=rows.mT)
            decoded = program.insert(first, aten.contiguous.default, decoded, val=rows.mT.contiguous())
        source.replace_all_uses_with(decoded)
