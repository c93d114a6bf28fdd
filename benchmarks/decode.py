"""Decode speed at batch 1, beside torchao and bfloat16, on transformers models with random weights.

    pip install torchao==0.17.0
    python benchmarks/decode.py --output benchmarks/results/decode.json

Each model is built and compiled in a process of its own, with empty caches. Several compile at once; when all of those
are ready they are timed one at a time, with the others idle.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from shapes import MODELS

SHORT, LONG, REPEATS = 33, 257, 3  # tokens; the difference of their times leaves out the prefill
HEADLINE = "Llama-3-8B"


class Job(NamedTuple):
    model: str
    weights: str
    runs: tuple[tuple[str, int], ...]  # each driver, with its prompt's length


def jobs(model: str) -> list[Job]:
    ours, best = ("qcompile.generate", 128), ("one CUDA graph", 128)
    if model != HEADLINE:
        return [Job(model, "torchao int4", (best,)), Job(model, "qcompile int4", (ours,))]
    return [
        Job(model, "torchao int4", (best,)),
        Job(model, "qcompile int4", (ours, ("qcompile.generate, sampling", 128), ("qcompile.generate", 8192))),
        Job(model, "torchao int4", (("one CUDA graph", 8192),)),
        Job(model, "torchao int4", (("model.generate", 128),)),
        Job(model, "qcompile int4", (("model.generate", 128),)),
        Job(model, "qcompile int4", (("reduce-overhead loop", 128),)),
        Job(model, "qcompile int8", (ours,)),
        Job(model, "bfloat16", (best,)),
    ]


def _work(job: Job, layers: int, building: Any, parent: Connection) -> list[dict[str, Any]]:
    began = time.perf_counter()
    import torch
    from drivers import DRIVERS, build
    from timing import read_bytes_per_second

    from qcompile.plan.report import held_bytes

    def seconds(run: Any, count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        run(count)
        torch.cuda.synchronize()
        return time.perf_counter() - start

    torch.set_grad_enabled(False)
    with building:  # the floats of every model would not fit together
        model = build(job.model, job.weights, None if job.model == HEADLINE else layers)
    rows, runs, held = [], [], torch.cuda.memory_allocated()
    for driver, length in job.runs:
        prompt, start = torch.randint(1000, (1, length), device="cuda"), time.perf_counter()
        runs.append(DRIVERS[driver](model, prompt))
        seconds(runs[-1], SHORT)
        first_call = None if rows else time.perf_counter() - start
        seconds(runs[-1], 4)  # a second call may compile again
        names = {"model": job.model, "layers": model.config.num_hidden_layers, "weights": job.weights, "driver": driver}
        rows.append(names | {"prompt": length, "first_call_seconds": first_call, "held_bytes": held})
    torch.cuda.empty_cache()
    print(f"ready after {time.perf_counter() - began:.0f} s: {job.model}, {job.weights}, {job.runs[0][0]}", flush=True)
    parent.send("ready")
    parent.recv()
    read = [weight for weight in model.parameters() if weight is not model.get_input_embeddings().weight]
    read += [model.lm_head.weight] * model.config.tie_word_embeddings
    for row, run in zip(rows, runs, strict=True):
        short, long = (min(seconds(run, count) for _ in range(REPEATS)) for count in (SHORT, LONG))
        row |= {"card": torch.cuda.get_device_name(), "tokens_per_second": (LONG - SHORT) / (long - short)}
        row["whole_call_seconds"] = long
        if job.weights != "torchao int4":
            row["share_of_bandwidth"] = sum(map(held_bytes, read)) * row["tokens_per_second"] / read_bytes_per_second()
    return rows


def work(job: Job, layers: int, building: Any, parent: Connection) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=f"{caches}/triton")
        try:
            parent.send(_work(job, layers, building, parent))
        except Exception:
            print(f"{job} failed:\n{traceback.format_exc(limit=-8)}", flush=True)
            parent.send([])


def run_together(wave: list[Job], layers: int) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    building, pipes = context.Semaphore(2), [context.Pipe() for _ in wave]
    workers = [
        context.Process(target=work, args=(job, layers, building, pipe[1]))
        for job, pipe in zip(wave, pipes, strict=True)
    ]
    for worker, (_, theirs) in zip(workers, pipes, strict=True):
        worker.start()
        theirs.close()
    rows = []
    for own in [own for own, _ in pipes if own.recv() == "ready"]:
        own.send("time")
        for row in own.recv():
            share, first = row.get("share_of_bandwidth"), row["first_call_seconds"]
            print(
                f"{row['model']:13}{row['weights']:15}{row['driver']:28}prompt {row['prompt']:<5}"
                f"{row['tokens_per_second']:7.0f} tokens/s  {row['held_bytes'] / 1e9:5.2f} GB",
                f"  first call {first:3.0f} s" if first else "",
                f"  {share:.0%} of the read bandwidth" if share else "",
                flush=True,
            )
            rows.append(row)
    for worker in workers:
        worker.join()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", default="", help="run only the weights whose name holds this, such as qcompile")
    parser.add_argument("--layers", type=int, default=16, help=f"of each model but {HEADLINE}, which is whole")
    parser.add_argument(
        "--jobs", type=int, default=12, help="models on the GPU at once; 12 need about 110 GB, 2 need 45"
    )
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    given = parser.parse_args()
    pending = [job for model in given.models for job in jobs(model) if given.only in job.weights]
    kinds = [[job for job in pending if (job.model == HEADLINE) == whole] for whole in (True, False)]
    rows = []
    for wave in (kind[start : start + given.jobs] for kind in kinds for start in range(0, len(kind), given.jobs)):
        rows += run_together(wave, given.layers)
        if given.output:
            given.output.write_text(json.dumps(rows, indent=1) + "\n")
    if len(rows) < sum(len(job.runs) for job in pending):
        raise SystemExit("some runs failed")


if __name__ == "__main__":
    main()
