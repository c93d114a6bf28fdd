"""A captured graph of pre-dispatch ATen ops, with what the passes know about it. Passes edit it in place."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qcompile.formats.format import MIXED_COLUMNS, Format
from qcompile.formats.packed import PackedWeight, part_specs
from qcompile.options import Options
from qcompile.plan.inventory import Inventory, Slot, Weight
from qcompile.quantizers.columns import Columns, Estimate
from qcompile.quantizers.rounding import NO_COLUMNS, check_finite, round_to_nearest
from qcompile.weight import QuantizedWeight

aten = torch.ops.aten


class Source(NamedTuple):
    """A linear's input, and the tensors other than the linear's own weight that its codes depend on."""

    readers: tuple[Weight, ...]
    estimate: Estimate | None = None
    others: tuple[Weight, ...] = ()  # the estimate's operands after the readers


@dataclass(frozen=True)
class Recipe:
    """How one weight is packed. Slots with equal recipes share one packed copy."""

    weight: Weight
    format: Format
    transposed: bool  # the parameter is `[K, N]`
    name: str = field(compare=False)
    source: Source | None = None

    def in_format(self, fmt: Format) -> "Recipe":
        """With column scales if the input is known and the format gains from them."""
        if self.source is None or fmt.input_rotation:  # A rotation has them always, for its signs.
            return replace(self, format=fmt)
        gains = fmt.bits <= 4 or fmt.grid in ("symmetric", "e4m3")
        scaled = gains and self.source.estimate is not None
        mixed = scaled and fmt.grid == "symmetric" and fmt.K % MIXED_COLUMNS == 0
        return replace(self, format=replace(fmt, column_scaled=scaled, mixed=mixed))

    @property
    def estimate(self) -> Estimate | None:
        return self.source.estimate if self.source and self.format.column_scaled else None

    @property
    def operands(self) -> tuple[Weight, ...]:
        return (*self.source.readers, *self.source.others) if self.source and self.estimate else ()

    @property
    def columns_key(self) -> Hashable:
        """Equal for weights whose column scales are."""
        tensor = self.weight.tensor
        return tensor.columns_key if isinstance(tensor, QuantizedWeight) else self.estimate and self.source

    def columns(self) -> Columns:
        return self.estimate.columns([each.tensor for each in self.operands]) if self.estimate else NO_COLUMNS

    def pack(self) -> PackedWeight:
        return pack(self.weight.tensor, self.format, self.transposed, self.name, self.columns())


def pack(tensor: Tensor, fmt: Format, transposed: bool, name: str, columns: Columns) -> PackedWeight:
    """Follows a recipe. Every entry point gets its codes here."""
    if isinstance(tensor, QuantizedWeight):
        return tensor.packed
    check_finite(tensor, name)
    matrix = tensor.detach()
    return round_to_nearest(matrix.mT if transposed else matrix, fmt, columns)


class Fusion(NamedTuple):
    kind: str
    where: str
    declined: str | None = None  # the reason, or None if the fusion was made


def value(node: Node) -> Any:
    """What a node gave when it was traced: a tensor with shape, dtype and device but no data, or a number."""
    return node.meta.get("val")


def traced_size(size: int | torch.SymInt) -> int | None:
    """A size as it was in the example, without a guard on it. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def same_shape(first: Sequence[int | torch.SymInt], second: Sequence[int | torch.SymInt]) -> bool:
    """Whether two shapes are equal on every call, without a guard on them."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def op_name(node: Node) -> str:
    if isinstance(node.target, OpOverload):
        return node.target._schema.name.replace("aten::", "").replace("::", ".")
    return getattr(node.target, "__name__", str(node.target))


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by name, with the defaults filled in."""
    assert isinstance(node.target, OpOverload)
    schema = node.target._schema.arguments
    positional = {argument.name: given for argument, given in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | positional | dict(node.kwargs)


def is_pure(node: Node) -> bool:
    """Whether a node does nothing but give its value."""
    return node.target is operator.getitem or (isinstance(node.target, OpOverload) and not node.is_impure())


def _plain(tensor: Tensor) -> Tensor:
    return tensor.tensors[0] if isinstance(tensor, QuantizedWeight) else tensor


@dataclass(eq=False)
class Program:
    module: GraphModule
    options: Options
    inventory: Inventory
    weights: dict[Node, Weight]  # the inputs or attributes that are parameters
    slots: dict[Node, Slot] = field(default_factory=dict)  # where the front end knows which slot such a node reads
    trainable: bool = False  # whether gradients must reach float weights that ask for them
    recipes: dict[Slot, Recipe] = field(default_factory=dict)
    left: dict[Slot, str] = field(default_factory=dict)  # why a matrix stays float
    declined: dict[Node, str] = field(default_factory=dict)  # why an op that reads a matrix was not matched
    parts: dict[Recipe, list[Node]] = field(default_factory=dict)
    fusions: list[Fusion] = field(default_factory=list)

    @property
    def graph(self) -> Graph:
        return self.module.graph

    def calls(self, *targets: Callable[..., Any]) -> Iterator[Node]:
        """The nodes that call one of the targets, in order, less those that were erased meanwhile."""
        found = [node for node in self.graph.nodes if node.op == "call_function" and node.target in targets]
        return (node for node in found if not node._erased)

    def insert(self, before: Node, target: Callable[..., Any], *args: Any, val: Any = None) -> Node:
        """A new call, with the source location of `before`, and its value too unless `val` is given."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args)
        node.meta = {key: before.meta[key] for key in ("nn_module_stack", "stack_trace") if key in before.meta}
        node.meta["val"] = value(before) if val is None else val
        return node

    def replace(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self.erase(old)

    def erase(self, node: Node) -> None:
        """Removes an unused node, and the pure nodes that only it needed."""
        inputs = node.all_input_nodes
        self.graph.erase_node(node)
        for source in inputs:
            if not source._erased and not source.users and is_pure(source):
                self.erase(source)

    def parts_of(self, recipe: Recipe, source: Node) -> list[Node]:
        """The nodes that will carry a recipe's parts. They are inputs or attributes, as the weight's node is."""
        if recipe not in self.parts:
            nodes = []
            for part, spec in part_specs(recipe.format).items():
                name = f"packed{len(self.parts)}_{part}"
                while hasattr(self.module, name):  # a graph that was rewritten before
                    name += "_"
                if source.op == "get_attr":
                    self.module.register_buffer(name, torch.empty(spec.shape, device="meta"))  # until `bind`
                with self.graph.inserting_before(self._first_reader_position(source)):
                    nodes.append(self.graph.create_node(source.op, name))
                nodes[-1].meta["val"] = _plain(value(source)).new_empty(spec.shape, dtype=spec.dtype)
            self.parts[recipe] = nodes
        return self.parts[recipe]

    def recipes_by_codes(self) -> dict[Node, Recipe]:
        """By the node of each one's first part."""
        return {nodes[0]: recipe for recipe, nodes in self.parts.items()}

    def _first_reader_position(self, source: Node) -> Node:
        inputs = self.graph.find_nodes(op="placeholder", sort=False)
        return source if source.op == "placeholder" else max(inputs).next if inputs else next(iter(self.graph.nodes))

    def bind(self) -> GraphModule:
        """Quantizes the weights of a program from `qcompile.capture`, and gives its module, which drops the floats."""
        for recipe, nodes in self.parts.items():
            for node, part in zip(nodes, recipe.pack().tensors, strict=True):
                self.module.register_buffer(str(node.target), part)
        for node in [node for node in self.weights if not node.users]:
            del self.weights[node]
            self.graph.erase_node(node)
        needed = {node.target for node in self.graph.find_nodes(op="get_attr")}
        for name, _ in list(self.module.named_parameters(remove_duplicate=False)):
            if name not in needed:
                owner, _, attribute = name.rpartition(".")
                delattr(self.module.get_submodule(owner), attribute)
        self.module.recompile()
        return self.module


Pass = Callable[[Program], None]
