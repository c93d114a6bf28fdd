"""Speed on the CPU, beside the float model under Inductor. Real weights.

    python benchmarks/cpu.py

A decoder writes at batch 1 after a prompt of 32; its step is compiled over a static cache, and called from a loop that
does nothing else. An encoder reads 8 x 128 tokens.
"""

import argparse
import copy
import functools

import torch
import transformers
from drivers import qcompile_generate
from shapes import CPU_DTYPES

import qcompile
from qcompile.bench.loops import Run, own_loop
from qcompile.bench.measuring import SHORT, least_seconds, steps_per_second

STEPS = 64


def tokens_per_second(run: Run) -> float:
    run(SHORT)
    return steps_per_second(run, SHORT, SHORT + STEPS)


def decoder(name: str, dtype: torch.dtype) -> None:
    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
    floats.generation_config = transformers.GenerationConfig(do_sample=False)
    loop, small = functools.partial(own_loop, room=SHORT + STEPS), qcompile.quantize(copy.deepcopy(floats))
    for label, driver, model in [
        ("float, Inductor", loop, floats),
        ("qcompile, the same loop", loop, small),
        ("qcompile.generate", qcompile_generate, small),
    ]:
        print(f"{name}  {label:26}{tokens_per_second(driver(model, torch.randint(1000, (1, 32)))):7.1f}", flush=True)


def encoder(name: str, dtype: torch.dtype) -> None:
    floats, ids = transformers.AutoModel.from_pretrained(name, dtype=dtype).eval(), torch.randint(1000, (8, 128))
    for scheme in (None, "int4", "w8a8"):
        fast = (
            torch.compile(floats, backend="qcompile", options={"scheme": scheme}) if scheme else torch.compile(floats)
        )
        fast(ids)
        speed = ids.numel() / least_seconds(functools.partial(fast, ids))
        print(f"{name}  {scheme or 'float, Inductor':26}{speed:7.1f}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decoders", nargs="*", default=["HuggingFaceTB/SmolLM2-135M-Instruct"])
    parser.add_argument("--encoders", nargs="*", default=["google-bert/bert-base-uncased"])
    parser.add_argument("--dtypes", nargs="+", choices=CPU_DTYPES, default=CPU_DTYPES, help="of both models")
    given = parser.parse_args()
    for dtype in given.dtypes:
        print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, {dtype}; tokens/s")
        for measure, names in ((decoder, given.decoders), (encoder, given.encoders)):
            for name in names:
                torch.compiler.reset()
                measure(name, getattr(torch, dtype))


if __name__ == "__main__":
    main()
