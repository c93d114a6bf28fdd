"""Finishes an exported model, and puts it in its place in one step."""

import contextlib
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from qcompile.onnx.functions import bodies
from qcompile.onnx.weights import DOMAIN, Target

SKIP_NORM = "SkipSimplifiedLayerNormalization"
LARGEST_FILE = 2**31 - 2**27  # of weights, in protobuf's 2 GiB


def _fuse_sums_into_norms(graph: ir.Graph) -> None:
    """`RMSNormalization(a + b)` and the sum itself, as one operator."""
    for norm in [node for node in graph if node.op_type == "RMSNormalization"]:
        total, gain = norm.inputs
        add = total.producer() if total is not None else None
        if (
            total is None
            or add is None
            or add.op_type != "Add"
            or total.is_graph_output()
            or norm.outputs[0].is_graph_output()
        ):
            continue
        is_plain = (
            total.shape is not None
            and len(total.shape) == 3
            and all(each and each.shape == total.shape for each in add.inputs)
        )
        if is_plain and gain is not None and gain.is_initializer() and norm.attributes.get_int("axis", -1) in (-1, 2):
            eps = {"epsilon": norm.attributes.get_float("epsilon", 1e-5)}
            fused = ir.node(SKIP_NORM, [*add.inputs, gain], eps, domain="com.microsoft", num_outputs=4)
            graph.insert_before(add, fused)
            for old, new in ((norm.outputs[0], fused.outputs[0]), (total, fused.outputs[3])):
                new.type, new.shape = old.type, old.shape
                old.replace_all_uses_with(new)
            graph.remove([norm, add], safe=True)


def finish(model: ir.Model, target: Target, axis_names: Callable[[str], dict[int, str]] | None) -> None:
    for text in bodies(target, model.opset_imports[""]):
        function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
        model.functions[function.identifier()] = function
    model.opset_imports.update({DOMAIN: 1, "com.microsoft": 1})
    if not target.standard:
        _fuse_sums_into_norms(model.graph)
    steps: list[ir.passes.PassBase] = [common.InlinePass()] * target.standard
    steps += [
        common.IdentityEliminationPass(),
        common.CommonSubexpressionEliminationPass(),
        common.RemoveUnusedNodesPass(),
    ]
    steps += [
        common.DeduplicateHashedInitializersPass(),
        common.RemoveUnusedFunctionsPass(),
        common.RemoveUnusedOpsetsPass(),
    ]
    ir.passes.Sequential(*steps, common.ClearMetadataAndDocStringPass(), common.NameFixPass())(model)
    for node in (node for node in model.graph if node.op_type == SKIP_NORM):
        node.outputs[1].name = node.outputs[2].name = ""  # statistics, which cost time if they have a name
    for value in (*model.graph.inputs, *model.graph.outputs):
        if axis_names and value.shape is not None:
            names = axis_names(str(value.name))
            value.shape = ir.Shape(
                [each if isinstance(each, int) else names.get(i, each) for i, each in enumerate(value.shape)]
            )
    for value in (
        *model.graph.inputs,
        *model.graph.initializers.values(),
        *(each for node in model.graph.all_nodes() for each in node.outputs),
    ):
        value.metadata_props.clear()
        if value.producer() and not value.is_graph_output() and value.shape is not None and value.shape.is_dynamic():
            value.shape = None  # A runtime would plan its memory by these, though a cache may be longer than they say.
    model.metadata_props.clear()


def _own_data(path: Path) -> list[Path]:
    """The data file that an earlier export to this path wrote, if it is still the one in use."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{8}}\.data")
    found = [each for each in path.parent.iterdir() if pattern.fullmatch(each.name)]
    return [each for each in found if path.is_file() and each.name.encode() in path.read_bytes()]


@contextlib.contextmanager
def writing(model: ir.Model, path: Path) -> Iterator[Path]:
    """Gives a finished file to check. It takes its place only if that succeeds."""
    size = sum(each.const_value.nbytes for each in model.graph.initializers.values() if each.const_value is not None)
    data = f"{path.name}.{secrets.token_hex(4)}.data" if size > LARGEST_FILE else None
    with tempfile.TemporaryDirectory(prefix=".qcompile-exporting-", dir=path.parent) as stage:
        ir.save(model, Path(stage, path.name), format="protobuf", external_data=data)
        yield Path(stage, path.name)
        earlier = _own_data(path)
        for name in filter(None, (data, path.name)):
            os.replace(Path(stage, name), path.with_name(name))
    for each in earlier:
        each.unlink()
