"""Decode speed on the CPU, beside the float model under Inductor. Real weights, batch 1, prompt 32.

    python benchmarks/cpu.py

The float model's step is compiled over a static cache, and called from a loop that does nothing else.
"""

import argparse
import copy
import functools
import time

import torch
import transformers
from drivers import Run, own_loop, qcompile_generate

import qcompile

SHORT, LONG, REPEATS = 5, 69, 5


def tokens_per_second(run: Run) -> float:
    def seconds(count: int) -> float:
        start = time.perf_counter()
        run(count)
        return time.perf_counter() - start

    run(SHORT)
    short, long = (min(seconds(count) for _ in range(REPEATS)) for count in (SHORT, LONG))
    return (LONG - SHORT) / (long - short)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name, prompt = parser.parse_args().model, torch.randint(1000, (1, 32))
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}; tokens/s")
    for dtype in (torch.float32, torch.bfloat16):
        floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        floats.generation_config = transformers.GenerationConfig(do_sample=False)
        loop, small = functools.partial(own_loop, room=LONG), qcompile.quantize(copy.deepcopy(floats))
        for label, driver, model in [
            ("float, Inductor", loop, floats),
            ("qcompile, the same loop", loop, small),
            ("qcompile.generate", qcompile_generate, small),
        ]:
            print(f"{dtype!s:16}{label:26}{tokens_per_second(driver(model, prompt)):6.1f}", flush=True)


if __name__ == "__main__":
    main()
