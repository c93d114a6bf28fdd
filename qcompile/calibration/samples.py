"""The `calibration` argument as calls of the model."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from qcompile import texts
from qcompile.backend.capture import Call, calls, leaving_no_trace
from qcompile.progress import progress

MOST_SAMPLES = 1024  # the activations of all are held together
WINDOW = 512
OWN_TEXTS = 32


def writes_text(model: Any) -> bool:
    is_text = getattr(model, "main_input_name", None) == "input_ids"
    return is_text and model.can_generate() and not model.config.is_encoder_decoder


def draw(logits: Tensor, seeded: torch.Generator) -> Tensor:
    """A column of tokens, one from each row's distribution. The generator is the CPU's, whatever the device."""
    totals = logits.detach().float().softmax(-1).cumsum(-1)
    draws = torch.rand(len(totals), 1, generator=seeded, device="cpu").to(totals.device) * totals[:, -1:]
    return torch.searchsorted(totals, draws).clamp(max=totals.shape[1] - 1)


@torch.no_grad()
def own_texts(model: Any, count: int, length: int) -> list[Call]:
    """Seeded samples of the model's own distribution. Half start as a document does, and half at a random token."""
    if not writes_text(model):
        raise ValueError(f'calibration="self" needs a decoder that generates text; a {type(model).__name__} does not')
    config, seeded = model.config.get_text_config(), torch.Generator().manual_seed(0)
    length = min(length, getattr(config, "max_position_embeddings", None) or length)
    ids = torch.randint(config.vocab_size, (count, 1), generator=seeded, device="cpu")
    if config.bos_token_id is not None and config.bos_token_id < config.vocab_size:
        ids[::2] = config.bos_token_id
    ids, cache = ids.to(model.device), None
    name = texts.cache_name(model)
    with leaving_no_trace(model), torch.compiler.set_stance("force_eager"):
        model.eval()
        for _ in progress(range(length - 1), "writing calibration text", "token"):
            output = model(ids if cache is None else ids[:, -1:], use_cache=True, **{name: cache})
            cache = output.get(name)
            ids = torch.cat([ids, draw(output.logits[:, -1], seeded).to(ids.device)], 1)
    return [Call((), texts.model_inputs(model, row)) for row in ids.split(1)]


def _tokenized(model: Any, given: list[str]) -> list[object]:
    name = getattr(model, "name_or_path", None)
    if not name or model.main_input_name != "input_ids":
        raise ValueError(
            "calibration on texts needs a transformers text model from a folder or the hub, with its tokenizer. "
            "Pass example inputs instead"
        )
    import transformers  # an extra

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return [texts.model_inputs(model, ids) for ids in texts.windows(model, tokenizer, given, WINDOW)]


def samples(model: nn.Module, calibration: object) -> list[Call]:
    if isinstance(calibration, str) and calibration == "self":
        return own_texts(model, OWN_TEXTS, WINDOW)
    if isinstance(calibration, str | bytes | Tensor | Mapping) or not isinstance(calibration, Iterable):
        raise ValueError(f'calibration is "self", or a list of texts or of example inputs; got {calibration!r:.80}')
    given = list(itertools.islice(calibration, MOST_SAMPLES + 1))
    if 0 < len(given) <= MOST_SAMPLES and all(isinstance(each, str) for each in given):
        given = _tokenized(model, given)
    if not given:
        raise ValueError("calibration is empty")
    if len(given) > MOST_SAMPLES:
        raise ValueError(f"calibration takes at most {MOST_SAMPLES} examples, texts, or runs of {WINDOW} tokens")
    device = next(model.parameters()).device
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to(device), calls(model, given))
