"""Chooses the next tokens as transformers' processors say, on the device, with no shape that changes between steps."""

from typing import Any

import torch
import transformers
from torch import Tensor

from qcompile.kernels import dispatch

# These treat a row's scores as a set, so they give the same on its few best as on all of it.
WARPERS = (
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
PROCESSORS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.MinLengthLogitsProcessor,
    transformers.MinNewTokensLengthLogitsProcessor,
    *WARPERS,
)
TIES = 64  # top-k keeps scores that equal the k-th; this many are looked for


class Sampler:
    def __init__(self, processors: list[Any], config: Any, prompt: Tensor, vocabulary: int) -> None:
        found = {type(processor): processor for processor in processors}
        self.samples = config.do_sample
        self.warpers = [processor for processor in processors if type(processor) in WARPERS]
        top_k = found.get(transformers.TopKLogitsWarper)
        self.candidates = top_k.top_k + TIES if top_k and top_k.top_k + TIES < vocabulary else None
        self.penalty = getattr(found.get(transformers.RepetitionPenaltyLogitsProcessor), "penalty", None)
        # A prompt may hold ids that the head cannot give. They all fall in one more column.
        self.seen = prompt.new_zeros((len(prompt), vocabulary + 1), dtype=torch.bool)
        self.seen.scatter_(1, prompt.long().clamp(max=vocabulary), True)
        self.ends, self.padding = config._eos_token_tensor, config._pad_token_tensor
        self.ended = prompt.new_zeros((len(prompt), 1), dtype=torch.bool)
        self.owed = None  # tokens that must come before an end
        if self.ends is not None and (owed := (config.min_length or 0) - prompt.shape[1]) > 0:
            self.owed = prompt.new_full((), owed)
            self.is_end = torch.isin(torch.arange(vocabulary, device=prompt.device), self.ends)

    def _scores(self, scores: Tensor) -> Tensor:
        if self.penalty is not None:
            scores = scores.float()
            penalized = torch.where(scores < 0, scores * self.penalty, scores / self.penalty)
            scores = torch.where(self.seen[:, :-1], penalized, scores)
        if self.owed is not None:
            scores = scores.masked_fill(self.is_end & (self.owed > 0), -torch.inf)
            self.owed.sub_(1)
        return scores

    def _draw(self, scores: Tensor) -> Tensor:
        ids = None
        if self.candidates:
            scores, ids = scores.topk(self.candidates, sorted=False)
        scores = scores.float()
        for warper in self.warpers:
            scores = warper(None, scores)
        drawn = torch.multinomial(scores.softmax(-1), 1)
        return drawn if ids is None else ids.gather(1, drawn)

    def __call__(self, logits: Tensor) -> Tensor:
        """Tokens `[B, 1]` from logits `[B, vocabulary]`."""
        scores = self._scores(logits)
        tokens = self._draw(scores) if self.samples else dispatch.argmax(scores)
        if self.ends is not None and len(tokens) > 1:  # a single row is never continued past its end
            tokens = torch.where(self.ended, self.padding, tokens)
            self.ended |= (tokens == self.ends).any(1, keepdim=True)
        if self.penalty is not None:
            self.seen.scatter_(1, tokens.clamp(max=self.seen.shape[1] - 1), True)
        return tokens
