"""Text as the inputs of a transformers model."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

LONGEST_TOKEN = 32  # characters, on average over a text


def read_text(path: Path, tokens: int) -> str:
    """Enough of a file's start for this many tokens."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(LONGEST_TOKEN * tokens)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason})") from error
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text


def first_tokens(windows: Iterable[Tensor], count: int) -> list[Tensor]:
    taken = []
    for window in windows:
        if count <= 0:
            break
        taken.append(window[:, :count])
        count -= window.shape[1]
    return taken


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


def cache_name(model: Any) -> str:
    """The argument that takes a KV cache, which depends on transformers' version."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
