"""Decides which model generates, and in whose loop."""

import copy
import logging
from dataclasses import fields
from typing import Any

import transformers
from torch import Tensor, nn

from qcompile.backend import frames
from qcompile.generation.loop import Loop, NotServed
from qcompile.generation.step import step_of
from qcompile.options import Options
from qcompile.weight import is_quantized

log = logging.getLogger("qcompile")

# transformers hands these to its own loops and processors alone.
NOT_HANDED_ON = (
    "assistant_model",
    "assistant_tokenizer",
    "custom_generate",
    "logits_processor",
    "stopping_criteria",
    "synced_gpus",
    "tokenizer",
)


def _stand_in(model: Any, options: dict[str, Any]) -> Any:
    """The same modules under another root, whose calls are quantized. The user's own root is left as it is."""
    root = copy.copy(model)
    vars(root).pop("_compiled_call", None)  # transformers' own compiled call, which is bound to the first root
    if not is_quantized(model):
        if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
            raise ValueError(
                f"a {type(model).__name__} generates through calls that the backend would not see, and so in float. "
                "Call qcompile.quantize(model) first"
            )
        root.compile(backend="qcompile", dynamic=True, options=options | {"cudagraphs": False})
    return root


def _obstacle(model: Any, arguments: dict[str, Any]) -> str | None:
    config = arguments.get("generation_config") or model.generation_config
    given = [name for name in NOT_HANDED_ON if arguments.get(name) is not None]
    given += [name for name in ("stop_strings", "token_healing") if arguments.get(name, getattr(config, name, None))]
    if given:
        return f"it uses {', '.join(given)}"
    if not isinstance(model, transformers.GenerationMixin) or model.config.is_encoder_decoder:
        return "the model is not a plain decoder"
    return None if len({tensor.device for tensor in model.parameters()}) == 1 else "the model spans several devices"


def generate(model: nn.Module, input_ids: Tensor | None, arguments: dict[str, Any]) -> Any:
    inner: Any = frames.unwrap(model)
    if not hasattr(inner, "generate"):
        raise TypeError(f"a {type(inner).__name__} does not generate text: it has no generate method")
    given = {field.name: arguments.pop(field.name) for field in fields(Options) if field.name in arguments}
    options = frames.compile_options(model) | given
    step = step_of(inner, options)
    root = _stand_in(inner, options)
    if input_ids is not None:
        arguments["input_ids"] = input_ids
    reason = _obstacle(inner, arguments)
    if reason is None:
        others = {name: argument for name, argument in arguments.items() if name != "streamer"}
        has_cache = any(isinstance(argument, transformers.Cache) for argument in others.values())
        try:
            return root.generate(**others, custom_generate=Loop(step, arguments.get("streamer"), has_cache))
        except NotServed as refusal:
            reason = str(refusal)
    log.info("transformers' own loop generates, since %s", reason)
    return (inner if is_quantized(inner) else root).generate(**arguments)
