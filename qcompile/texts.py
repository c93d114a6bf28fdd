"""Text as the inputs of a transformers model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def longest_input(model: Any, tokenizer: Any) -> int:
    return min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", None) or 2**31)


def windows(model: Any, tokenizer: Any, texts: Iterable[str], length: int) -> list[Tensor]:
    """Each text cut into runs `[1, length]` of tokens, or fewer where it ends, with the special tokens."""
    length, runs = min(length, longest_input(model, tokenizer)), []
    marked, plain = (tokenizer("a", add_special_tokens=special).input_ids for special in (True, False))
    start = marked.index(plain[0])
    before, after = marked[:start], marked[start + len(plain) :]
    room = length - len(before) - len(after)
    if room < 1:
        raise ValueError(f"a window of {length} tokens leaves no room for text")
    for text in texts:
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        runs += [before + ids[at : at + room] + after for at in range(0, len(ids), room)]
    return [torch.tensor([run], device=model.device) for run in runs]


def model_inputs(model: Any, ids: Tensor) -> dict[str, Any]:
    """An encoder-decoder's encoder reads the first half, and its decoder the second."""
    if model.config.is_encoder_decoder:
        half = max(ids.shape[1] // 2, 1)
        start = torch.full_like(ids[:, :1], model.config.decoder_start_token_id)
        named = {"input_ids": ids[:, :half], "decoder_input_ids": torch.cat([start, ids[:, half:]], 1)}
    else:
        named = {"input_ids": ids}
    return named | ({"use_cache": False} if model.can_generate() else {})
