"""The decoding loop, as the function that transformers' `generate` calls once it has prepared everything."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerationMode

from qcompile.backend.frames import collector_paused
from qcompile.formats.bits import round_up
from qcompile.generation import replay
from qcompile.generation.cache import StepCache, is_readable
from qcompile.generation.sampling import PROCESSORS, Sampler
from qcompile.generation.step import Inputs, Step

CRITERIA = (transformers.MaxLengthCriteria, transformers.EosTokenCriteria)
MODEL_ARGUMENTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}
GROWTH = 1024  # the cache grows by this many tokens or by its own length, so a high limit costs no memory


class NotServed(Exception):
    """Raised before anything has changed. The message is the reason."""


def _cache_name(arguments: dict[str, Any]) -> str:
    return next((name for name, given in arguments.items() if isinstance(given, transformers.Cache)), "")


def _refusal(
    model: Any, processors: list[Any], criteria: list[Any], config: Any, arguments: dict[str, Any]
) -> str | None:
    name = _cache_name(arguments)
    unknown = [type(each).__name__ for each in (*processors, *criteria) if type(each) not in (*PROCESSORS, *CRITERIA)]
    unknown += [key for key, given in arguments.items() if given is not None and key not in {*MODEL_ARGUMENTS, name}]
    flags = ("output_scores", "output_attentions", "output_hidden_states", "disable_compile", "compile_config")
    unknown += [flag for flag in flags if getattr(config, flag)]
    if unknown:
        return f"it uses {', '.join(unknown)}"
    if config.get_generation_mode() not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"it uses {config.get_generation_mode().value}"
    if not config.use_cache or not is_readable(arguments.get(name)):
        return "it has no plain KV cache"
    if not model._can_compile_fullgraph or model.config._attn_implementation not in ("sdpa", "eager"):
        return "the model does not run on a static cache"
    if arguments.get("position_ids") is not None and arguments["position_ids"].ndim != 2:
        return "its positions have several axes"
    return None


@dataclass
class Loop:
    step: Step
    streamer: Any
    has_own_cache: bool  # whether the user passed one
    inputs: Inputs | None = None  # of the latest step
    start: int = 1  # tokens in the cache when the steps begin

    def _inputs(
        self, source: Any, tokens: Tensor, arguments: dict[str, Any], length: int, room: int, release: bool
    ) -> Inputs:
        """For the step after `length` tokens, with `room` for more. The arguments are those of the prompt."""
        # Coarse sizes let a call use the last one's graph, and cost one sequence little.
        capacity = round_up(length + room, 512 if tokens.is_cuda and len(tokens) == 1 else 64)
        mask = tokens.new_ones((len(tokens), capacity), dtype=torch.bool)
        if (given := arguments.get("attention_mask")) is not None:
            mask[:, : given.shape[1]] = given
        positions = arguments.get("position_ids")
        if positions is not None:
            positions = (positions[:, -1:] + 1 + length - self.start).expand(len(tokens), 1).clone()
        return Inputs(tokens, positions, mask, StepCache(source, length, capacity, release), _cache_name(arguments))

    def _try_step(self, model: Any, prompt: Tensor, arguments: dict[str, Any]) -> None:
        """Compiles the step on a cache of its own, to learn whether it is whole before the user's cache is touched."""
        name, tokens = _cache_name(arguments), prompt[:, -1:].long().clone(memory_format=torch.contiguous_format)
        scratch = transformers.DynamicCache(config=model.config)
        some = prompt[:, -256:]  # like the prompt, so that no kernel is compiled for this call alone
        settings = {key: arguments[key] for key in ("logits_to_keep",) if key in arguments} | {name: scratch}
        with torch.compiler.set_stance("force_eager"):
            model(input_ids=some, attention_mask=torch.ones_like(some), use_cache=True, **settings)
        if not is_readable(scratch) or any(layer.keys is None for layer in scratch.layers):
            self.step.is_whole = False
            return
        positions = None if arguments.get("position_ids") is None else torch.zeros_like(tokens)
        self.step(model, self._inputs(scratch, tokens, {name: scratch, "position_ids": positions}, 1, 511, True))

    def _steps(
        self, model: Any, logits: Tensor, sampler: Sampler, arguments: dict[str, Any], count: int, keeps: bool
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Up to `count` times, the tokens and the logits that they came from. Both hold until the next."""
        tokens = sampler(logits)
        yield tokens, logits
        source, length, end = arguments[_cache_name(arguments)], self.start, self.start + count - 1
        while length < end:
            room = min(end - length, max(length, GROWTH))
            # transformers keeps a static cache of its own making for the next call.
            release = length > self.start or (not keeps and type(source) is transformers.DynamicCache)
            self.inputs = self.step.in_kept_memory(self._inputs(source, tokens, arguments, length, room, release))
            tokens, room = self.inputs.tokens, min(end, self.inputs.mask.shape[1]) - length
            step = functools.partial(self.step, model, self.inputs)
            results = self.inputs.graph.repeat(step, tokens.device, lambda: bool(self.step.is_whole))
            chosen = replay.after_each(results, lambda logits, tokens=tokens: tokens.copy_(sampler(logits)))  # type: ignore[misc]
            yield from ((tokens, logits) for logits in itertools.islice(chosen, room))
            source, length = self.inputs.cache, length + room

    def __call__(
        self, model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:  # fmt: skip
        config = generation_config
        if refusal := _refusal(model, logits_processor, stopping_criteria, config, model_kwargs):
            raise NotServed(refusal)
        # transformers 5.17 switches experts to a decode form for the loop. Later ones choose it on each call.
        decoding = getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)
        if self.step.is_whole is None:
            with decoding(), collector_paused():
                self._try_step(model, input_ids, model_kwargs)
        if not self.step.is_whole:
            raise NotServed("the model's decode step is not one graph")

        if self.streamer is not None:
            self.streamer.put(input_ids.cpu())
        cache = model_kwargs[_cache_name(model_kwargs)]
        keeps = bool(config.return_dict_in_generate or self.has_own_cache)
        logits = model._prefill(input_ids, config, model_kwargs).logits[:, -1]
        self.start = int(cache.get_seq_length())
        sampler = Sampler(logits_processor, config, input_ids, logits.shape[1])
        ends = set() if sampler.ends is None else set(sampler.ends.tolist())
        steps = self._steps(model, logits, sampler, model_kwargs, config.max_length - input_ids.shape[1], keeps)
        wants_logits = config.return_dict_in_generate and config.output_logits
        copied = ((tokens, logits.to(torch.float32, copy=True) if wants_logits else None) for tokens, logits in steps)
        columns, history, running = [], [], set(range(len(input_ids)))
        with decoding():
            for tokens, scores in replay.on_host(copied):
                columns.append(tokens.flatten().tolist())
                history.append(scores)
                if self.streamer is not None:
                    self.streamer.put(torch.tensor(columns[-1], device="cpu"))
                running = {row for row in running if columns[-1][row] not in ends}
                if not running:
                    break
        if self.inputs is not None:
            if keeps:
                self.inputs.cache.append_to(cache, self.start, self.start + len(columns) - 1)
            self.step.keep(self.inputs)
        if self.streamer is not None:
            self.streamer.end()
        sequences = torch.cat([input_ids, torch.tensor(columns, device=input_ids.device).T], dim=1)
        if not config.return_dict_in_generate:
            return sequences
        return GenerateDecoderOnlyOutput(
            sequences, logits=tuple(history) if wants_logits else None, past_key_values=cache
        )
