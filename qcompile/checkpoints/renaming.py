"""Gives a checkpoint's tensors the names that a transformers model has for them, by transformers' own rules."""

import re
from collections import defaultdict
from typing import Any

from qcompile.checkpoints.files import CheckpointError
from qcompile.checkpoints.sources import Checkpoint

STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
EXPERT = re.compile(r"(?P<prefix>.*\.(?P<index>\d+)\.\w+\.)\w")


def _in_model(name: str, modules: set[str], base: str) -> str:
    """With or without the base model's prefix, whichever leads deeper into the modules."""

    def depth(name: str) -> int:
        parts = name.split(".")
        return next((i for i in range(len(parts), 0, -1) if ".".join(parts[:i]) in modules), 0)

    spellings = [name, name.removeprefix(f"{base}."), f"{base}.{name}"]
    return name if depth(name) >= 2 else max(spellings, key=lambda each: depth(each) - (each == spellings[2]))


def rename(model: Any, source: Checkpoint) -> bool:
    """Also finds the pieces of stacks. Says whether transformers would merge or split tensors in some other way."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    steps, known = get_model_conversion_mapping(model), {*model.state_dict()}
    modules = {path for path, _ in model.named_modules(remove_duplicate=False)}
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    renamings = [step for step in steps if step not in converters]
    stacking = {
        pattern: step.source_patterns
        for step in converters
        if [(type(each).__name__, getattr(each, "dim", None)) for each in step.operations] in STACKING
        for pattern in step.source_patterns
    }

    def own(name: str) -> tuple[str, str | None]:
        new, pattern = (name, None) if name in known else rename_source_key(name, renamings, converters)
        return new if new in known else _in_model(new, modules, model.base_model_prefix), pattern

    found, converts = {}, False
    pieces: defaultdict[str, dict[tuple[int, int], str]] = defaultdict(dict)
    widths: dict[str, int] = {}
    for name, entry in source.tensors.items():
        expert = EXPERT.match(name)
        stack, pattern = own(f"{expert['prefix']}weight") if expert else ("", None)
        if expert and pattern in stacking:
            pieces[stack][int(expert["index"]), stacking[pattern].index(pattern)] = expert["prefix"]
            widths[stack] = len(stacking[pattern])
        else:
            name, pattern = own(name)
            converts |= pattern is not None
        found[name] = entry
    for stack in sorted(pieces.keys() & known):
        places = [[(i, j) for j in range(widths[stack])] for i in range(len(model.get_parameter(stack)))]
        if odd := pieces[stack].keys() ^ {place for expert in places for place in expert}:
            raise CheckpointError(f"{source.name}, {stack}: a linear of expert {min(odd)[0]} is missing or spare")
        source.pieces[stack] = [[pieces[stack][place] for place in expert] for expert in places]
    source.tensors = found
    return converts
