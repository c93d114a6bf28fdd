"""Times whole models. Each is built and compiled in a process of its own, with empty caches.

Several compile at once. When all of those are ready they are timed one at a time, with the others idle.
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

REPEATS = 3


class Case(NamedTuple):
    driver: str
    prompt: int = 128
    batch: int = 1

    @property
    def counts(self) -> tuple[int, int]:
        """Of steps, in a short and a long run. The difference of their times leaves out what each does only once."""
        return (2, 10) if self.driver == "prefill" else (33, 257)


class Job(NamedTuple):
    model: str
    weights: str
    cases: tuple[Case, ...]
    layers: int | None = None  # None for the whole model


def _work(job: Job, building: Any, parent: Connection) -> list[dict[str, Any]]:
    began = time.perf_counter()
    import torch
    from drivers import DRIVERS, build
    from shapes import MODELS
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
        model = build(job.model, job.weights, job.layers)
    rows, runs, held = [], [], torch.cuda.memory_allocated()
    for case in job.cases:
        prompt, start = torch.randint(1000, (case.batch, case.prompt), device="cuda"), time.perf_counter()
        runs.append(DRIVERS[case.driver](model, prompt))
        seconds(runs[-1], case.counts[0])
        first_call = None if rows else time.perf_counter() - start
        seconds(runs[-1], 4)  # a second call may compile again
        names = {"model": job.model, "layers": model.config.num_hidden_layers, "weights": job.weights}
        rows.append(names | case._asdict() | {"first_call_seconds": first_call, "held_bytes": held})
    torch.cuda.empty_cache()
    print(
        f"ready after {time.perf_counter() - began:.0f} s: {job.model}, {job.weights}, {job.cases[0].driver}",
        flush=True,
    )
    parent.send("ready")
    parent.recv()
    read = [weight for weight in model.parameters() if weight is not model.get_input_embeddings().weight]
    read += [model.lm_head.weight] * model.config.tie_word_embeddings
    for row, run, case in zip(rows, runs, job.cases, strict=True):
        short, long = (min(seconds(run, count) for _ in range(REPEATS)) for count in case.counts)
        tokens = (case.counts[1] - case.counts[0]) * case.batch * (case.prompt if case.driver == "prefill" else 1)
        row |= {"card": torch.cuda.get_device_name(), "tokens_per_second": tokens / (long - short)}
        row["whole_call_seconds"] = long
        if job.weights != "torchao int4" and case.batch == 1 and case.driver != "prefill" and job.model in MODELS:
            row["share_of_bandwidth"] = sum(map(held_bytes, read)) * row["tokens_per_second"] / read_bytes_per_second()
    return rows


def work(job: Job, building: Any, parent: Connection) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=f"{caches}/triton")
        try:
            parent.send(_work(job, building, parent))
        except Exception:
            print(f"{job} failed:\n{traceback.format_exc(limit=-8)}", flush=True)
            parent.send([])


def run_together(wave: list[Job]) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    building, pipes = context.Semaphore(2), [context.Pipe() for _ in wave]
    workers = [
        context.Process(target=work, args=(job, building, pipe[1])) for job, pipe in zip(wave, pipes, strict=True)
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
                f"{row['model']:14}{row['weights']:28}{row['driver']:28}{row['batch']:2} x {row['prompt']:<5}"
                f"{row['tokens_per_second']:7.0f} tokens/s  {row['held_bytes'] / 1e9:5.2f} GB",
                f"  first call {first:3.0f} s" if first else "",
                f"  {share:.0%} of the read bandwidth" if share else "",
                flush=True,
            )
            rows.append(row)
    for worker in workers:
        worker.join()
    return rows


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run only the weights whose name holds this, such as qcompile")
    parser.add_argument("--jobs", type=int, default=12, help="models on the GPU at once; 12 need 110 GB, 2 need 45")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    return parser


def run(groups: list[list[Job]], given: argparse.Namespace) -> None:
    """Jobs of different groups never share the GPU."""
    groups, rows = [[job for job in group if given.only in job.weights] for group in groups], []
    for wave in (group[start : start + given.jobs] for group in groups for start in range(0, len(group), given.jobs)):
        rows += run_together(wave)
        if given.output:
            given.output.write_text(json.dumps(rows, indent=1) + "\n")
    if len(rows) < sum(len(job.cases) for group in groups for job in group):
        raise SystemExit("some runs failed")
