"""A causal language model as a function of flat tensors, under the names that ONNX runtimes expect."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.export import Dim

from qcompile import texts
from qcompile.backend.capture import Call


class WithCache(nn.Module):
    """The mask says how much of each past tensor is filled, so a runtime may pass longer ones and write into them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.cache_name = texts.cache_name(model)

    def _call(self, cache: Any, **inputs: Tensor) -> list[Tensor]:
        logits = self.model(**inputs, use_cache=True, **{self.cache_name: cache}).logits
        return [logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))]

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: list[Tensor]
    ) -> list[Tensor]:
        length, layers = attention_mask.shape[1] - input_ids.shape[1], []
        for keys, values in zip(past[::2], past[1::2], strict=True):
            layers.append(layer := transformers.DynamicLayer())  # A sliding window is kept whole, and masked.
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        return self._call(transformers.Cache(layers=layers), **inputs)

    @torch.no_grad()
    def sample(self, batch: int, old: int, new: int, padding: int = 0) -> Call:
        """A call on seeded tokens, whose first row starts with padding."""
        ids = torch.randint(
            self.model.config.get_text_config().vocab_size,
            (batch, old + new),
            generator=torch.Generator().manual_seed(old),
        )
        mask = torch.ones_like(ids)
        mask[0, :padding] = 0
        positions, first = (mask.cumsum(1) - 1).clamp(min=0), slice(max(old, 1))
        inputs = {"input_ids": ids[:, first], "attention_mask": mask[:, first], "position_ids": positions[:, first]}
        _, *past = self._call(transformers.DynamicCache(), **inputs)
        if not past or not all(torch.is_tensor(each) and each.ndim == 4 for each in past):
            raise ValueError(
                f"a {type(self.model).__name__} has no plain KV cache. Pass an example, to export it with none"
            )
        rest = ids[:, old:].clone(), mask, positions[:, old:].clone()
        return Call((*rest, [each[:, :, :old].clone() for each in past]), {})


def interface(example: Call) -> dict[str, Any]:
    """The names and dynamic axes, as `torch.onnx.export` takes them."""
    caches = [f"{i // 2}.{'value' if i % 2 else 'key'}" for i in range(len(example.args[3]))]
    tokens = {0: Dim.AUTO, 1: Dim.AUTO}
    return {
        "input_names": ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in caches)],
        "output_names": ["logits", *(f"present.{name}" for name in caches)],
        "dynamic_shapes": (tokens, tokens, tokens, [{0: Dim.AUTO, 2: Dim.AUTO}] * len(caches)),
    }


def axis_names(name: str) -> dict[int, str]:
    if name.startswith(("past_key_values.", "present.")):
        return {0: "batch_size", 2: "past_sequence_length" if name.startswith("past") else "total_sequence_length"}
    return {0: "batch_size", 1: "total_sequence_length" if name == "attention_mask" else "sequence_length"}


def genai_config(model: Any, cache_shapes: list[Any], shares_buffers: bool, target: str) -> dict[str, Any]:
    config, generation = model.config.get_text_config(), model.generation_config
    ends = generation.eos_token_id if generation.eos_token_id is not None else config.eos_token_id or 0
    names = {name: name for name in ("input_ids", "attention_mask", "position_ids")}
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": [] if target == "cpu" else [{"cuda": {}}]},
        "head_size": cache_shapes[0][3],
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": cache_shapes[0][1],
        "num_hidden_layers": len(cache_shapes) // 2,
        "inputs": names | {"past_key_names": "past_key_values.%d.key", "past_value_names": "past_key_values.%d.value"},
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
    }
    length, padding = getattr(config, "max_position_embeddings", None) or 2048, generation.pad_token_id
    tokens = {"bos_token_id": generation.bos_token_id or 0, "eos_token_id": ends}
    tokens["pad_token_id"] = padding if padding is not None else ends[0] if isinstance(ends, list) else ends
    sampling = {
        key: each
        for key in ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
        if (each := getattr(generation, key)) is not None
    }
    return {
        "model": {
            "type": "decoder",
            "vocab_size": config.vocab_size,
            "context_length": length,
            **tokens,
            "decoder": decoder,
        },
        "search": {"max_length": length, "past_present_share_buffer": shares_buffers, **sampling},
    }
