"""Decides each matrix's format, or why it stays float, from its uses and the options."""

import re
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor, nn

from qcompile.formats.format import FLOAT_DTYPES, PER_ROW, PER_ROW_SCHEMES, PLAIN_BYTES, RESIDUALS, Format, dtype_name
from qcompile.formats.packed import resident_layout
from qcompile.options import DEFAULT_SCHEME, Options, Request, matches
from qcompile.plan.inventory import Slot, Weight
from qcompile.plan.program import Program, Recipe, aten
from qcompile.plan.uses import Use, find_uses, is_declared_table
from qcompile.weight import QuantizedWeight

ADAPTERS = "*lora_*"
TABLE_SCHEME = "int8"
# A stack's kernels neither rotate nor round inputs, so it takes the nearest scheme that does neither.
FOR_STACKS = dict.fromkeys(PLAIN_BYTES, "int8") | dict.fromkeys(("w4a8", *RESIDUALS), "int4")


def is_matrix(tensor: Tensor) -> bool:
    """Whether a parameter could be a linear's or an embedding's, stacked or not. Coverage counts these."""
    return tensor.ndim == 2 or (tensor.ndim == 3 and len(tensor) > 1 and min(tensor.shape[1:]) >= 32)


def default_group_size(K: int) -> int:
    return next((size for size in (128, 64, 32) if K % size == 0), 128)


def _obstacle(weight: Weight, uses: list[Use]) -> str | None:
    """What no option can overcome."""
    if not uses:
        return "it was not used by the example"
    if weight.tensor.dtype not in FLOAT_DTYPES:
        return f"its dtype is {dtype_name(weight.tensor.dtype)}"
    if weight.tensor.numel() == 0:
        return "it is empty"
    if len({use.transposed for use in uses if use.role != "other"}) > 1:
        return "it is multiplied along both of its axes"
    return next((use.reason for use in uses if use.role == "other"), None)


def _objection(slot: Slot, roles: set[str], N: int, K: int) -> str | None:
    """Why the defaults leave a weight alone. An override wins."""
    if slot.left_float:
        return slot.left_float
    if matches(ADAPTERS, slot.names):
        return "it is an adapter"
    if "router" in roles and not roles & {"table", "head"}:
        return "it is a router"
    if N < 16 or K < 32 or N * K < 4096:
        return "it is too small to gain"
    return None


def _decide(weight: Weight, slot: Slot, uses: list[Use], options: Options) -> Recipe | str:
    tensor = weight.tensor
    if isinstance(tensor, QuantizedWeight):
        return Recipe(weight, tensor.format, tensor.transposed, slot.names[0])
    if pattern := options.exclusion(slot.names):
        return f"it is excluded by {pattern!r}"
    if obstacle := _obstacle(weight, uses):
        return obstacle
    transposed = uses[0].transposed
    *stack, N, K = (tensor.mT if transposed else tensor).shape
    roles: set[str] = {use.role for use in uses} | ({"table"} if is_declared_table(weight) else set())
    override = options.override(slot.names)
    if override is None and (objection := _objection(slot, roles, N, K)):
        return objection
    if options.saved_as and override is None and (roles & {"table", "head"} or not isinstance(slot.module, nn.Linear)):
        return f"servers of {options.saved_as} take only the inner nn.Linear layers"
    default = TABLE_SCHEME if roles & {"table", "head"} else options.scheme or DEFAULT_SCHEME
    default = FOR_STACKS.get(default, default) if stack else default
    asked = Request(override.scheme or default, override.group_size) if override else Request(default)
    scheme, group_size = asked.scheme or default, asked.group_size or options.group_size or default_group_size(K)
    per_row = group_size > K or scheme in PER_ROW_SCHEMES or (options.saved_as and K % group_size)
    fmt = Format.of(scheme, N, K, PER_ROW if per_row else group_size, resident_layout(tensor.device))
    if options.saved_as and tensor.dtype == torch.float16 and not fmt.input_dtype:
        fmt = replace(fmt, scale_dtype=torch.float16)
    if stack and scheme in FOR_STACKS:
        raise ValueError(f"{slot.names[0]} is a stack of matrices, which cannot be {scheme}; try {FOR_STACKS[scheme]}")
    return Recipe(weight, replace(fmt, matrices=sum(stack)), transposed, slot.names[0])


def _is_einsum(use: Use) -> bool:
    return use.node.target is aten.einsum.default


def _siblings(weight: Weight) -> object:
    """Equal for the same weight of each expert in a list. An example reaches only some of those."""
    return re.sub(r"\d+", "", weight.names[0]), weight.tensor.shape, type(weight.slots[0].module)


def choose_recipes(*programs: Program) -> None:
    """Fills in `recipes` and `left`. Several programs of one model, with one inventory, get one answer."""
    uses: defaultdict[Weight, list[Use]] = defaultdict(list)
    for program in programs:
        for use in find_uses(program):
            uses[use.weight].append(use)
    matrices = [
        weight
        for weight in programs[0].inventory.values()
        if is_matrix(weight.tensor) or (weight.tensor.ndim == 3 and any(map(_is_einsum, uses[weight])))
    ]
    of_siblings = {_siblings(weight): uses[weight] for weight in matrices if uses[weight]}
    shared: dict[Recipe, Recipe] = {}  # equal recipes go by the first one's name
    recipes, left = {}, {}
    for weight in matrices:
        for slot in weight.slots:
            decision = _decide(
                weight, slot, uses[weight] or of_siblings.get(_siblings(weight), []), programs[0].options
            )
            if isinstance(decision, Recipe):
                recipes[slot] = shared.setdefault(decision, decision)
            else:
                left[slot] = decision
    for program in programs:
        program.recipes, program.left = recipes, left
