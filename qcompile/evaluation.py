"""How much worse a quantized transformers model is than the float one, on text."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.progress import progress
from qcompile.texts import model_inputs

POSITIONS = 256  # whose distributions are held at a time


class LanguageScores(NamedTuple):
    float_perplexity: float
    perplexity: float
    kl: float  # from the float model's distribution, in nats a token
    top1_agreement: float


class EncoderScores(NamedTuple):
    cosine: float  # the mean, between the two models' vectors for one passage
    neighbour_agreement: float  # the share of passages whose nearest other one is the same


@torch.no_grad()
def language_scores(reference: Any, candidate: Any, windows: Sequence[Tensor]) -> LanguageScores:
    """Over every token that has one before it in its window."""
    totals, count = torch.zeros(4, dtype=torch.float64, device="cpu"), 0
    for window in progress(windows, "scoring", "window"):
        inputs = model_inputs(reference, window)
        tokens = inputs.get("decoder_input_ids", window)[0, 1:, None]
        logits = [model(**inputs).logits[0, :-1] for model in (reference, candidate)]
        for start in range(0, len(tokens), POSITIONS):
            exact, close = (each[start : start + POSITIONS].float().log_softmax(-1) for each in logits)
            losses = [-each.gather(1, tokens[start : start + POSITIONS]).sum() for each in (exact, close)]
            kl = (exact.exp() * (exact - close)).where(exact > -torch.inf, 0).sum()
            totals += torch.stack([*losses, kl, (exact.argmax(1) == close.argmax(1)).sum()]).cpu()
        count += len(tokens)
    if not count:
        raise ValueError("the text is too short: it needs at least two tokens")
    float_loss, loss, kl, agreement = (totals / count).tolist()
    return LanguageScores(math.exp(min(float_loss, 700)), math.exp(min(loss, 700)), kl, agreement)


@torch.no_grad()
def encoder_scores(reference: Any, candidate: Any, passages: Sequence[Tensor]) -> EncoderScores:
    """A passage's vector is the mean of its last hidden states."""
    if len(passages) < 3:
        raise ValueError(f"the text is too short: an encoder needs at least three different lines; got {len(passages)}")
    pairs = [
        torch.cat([model.base_model(input_ids=ids)[0].float().mean(1) for model in (reference, candidate)])
        for ids in progress(passages, "scoring", "passage")
    ]
    exact, close = F.normalize(torch.stack(pairs, 1), dim=-1)
    nearest = [(each @ each.T).fill_diagonal_(-2).argmax(1) for each in (exact, close)]
    return EncoderScores(float((exact * close).sum(1).mean()), float((nearest[0] == nearest[1]).float().mean()))
