"""The size and speeds of one transformers text model."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcompile import texts
from qcompile.bench.loops import Run, backend_of, own_loop
from qcompile.calibration.samples import writes_text

REPEATS = 3
SHORT = 4  # steps of a short run


class Figures(NamedTuple):
    bytes: int
    first_call_seconds: float  # of decoding, or else of the prefill
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None


def tensor_bytes(tensor: Any) -> int:
    """Of any library's weight."""
    if not hasattr(tensor, "__tensor_flatten__"):
        scales = getattr(tensor, "quant_state", None)  # bitsandbytes keeps them beside the codes
        return tensor.nbytes + (scales.absmax.nbytes if scales else 0)
    return sum(tensor_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def least_seconds(work: Callable[[], object]) -> float:
    return min(seconds(work) for _ in range(REPEATS))


def steps_per_second(run: Run, short: int, long: int, strict: bool = False) -> float:
    """Of a run that has been compiled. The short run's time is taken off, to leave out what each does only once.

    Where that would leave little but noise, it is an error if `strict`. Otherwise the whole of the long run counts,
    which can only understate the speed.
    """
    rounds = [[seconds(functools.partial(run, count)) for count in (short, long)] for _ in range(REPEATS)]
    base, whole = map(min, zip(*rounds, strict=True))  # They take turns, so that a slow spell meets both.
    if whole > 1.25 * base:
        return (long - short) / (whole - base)
    if strict:
        raise RuntimeError(f"{whole - base:.3f} s for {long - short} steps is lost in the {base:.3f} s of any call")
    return long / whole


def machine(device: torch.device | str) -> str:
    is_gpu = torch.device(device).type == "cuda"
    return torch.cuda.get_device_name(device) if is_gpu else f"{torch.get_num_threads()} CPU threads"


@torch.no_grad()
def measure(model: Any, prompt: Tensor, steps: int) -> Figures:
    """Only a decoder that can run on a static cache is timed at decoding."""
    torch.compiler.reset()
    inputs, first_call, decode = texts.model_inputs(model, prompt), None, None
    if writes_text(model) and model._can_compile_fullgraph:
        run, inputs = own_loop(model, prompt, SHORT + steps), inputs | {"logits_to_keep": 1}
        first_call, decode = seconds(lambda: run(SHORT)), len(prompt) * steps_per_second(run, SHORT, SHORT + steps)
    fast = torch.compile(model, backend=backend_of(model), mode="reduce-overhead", dynamic=False)
    first_prefill = seconds(lambda: fast(**inputs))
    prefill = prompt.numel() / min(least_seconds(lambda: fast(**inputs)) for _ in range(2))  # a CUDA graph starts late
    return Figures(sum(map(tensor_bytes, model.parameters())), first_call or first_prefill, prefill, decode)
