"""Times whole models. Each is built and compiled in a process of its own.

Several compile at once. When all of those are ready they are timed one at a time, with the others idle.
"""

import argparse
import functools
import json
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from drivers import DRIVERS, build
from shapes import DEVICE, MODELS
from timing import one_thread, read_bytes_per_second

import qcompile
from qcompile.bench.loops import Run
from qcompile.bench.measuring import machine, seconds, steps_per_second, tensor_bytes

Row = dict[str, Any]
LONG_RUN = 0.1 if DEVICE == "cuda" else 0.25  # seconds, where a case gives no counts


class Case(NamedTuple):
    driver: str
    prompt: int = 128
    batch: int = 1
    # Of steps, in a short and a long run. The difference of their times leaves out what each does only once.
    counts: tuple[int, int] | None = (33, 257)

    @property
    def tokens(self) -> int:
        """To a step."""
        return self.batch * (self.prompt if self.driver.endswith("prefill") else 1)


class Job(NamedTuple):
    model: str
    weights: str
    cases: tuple[Case, ...]
    layers: int | None = None  # None for the model's own
    vocabulary: int | None = None
    is_saved: bool = False  # whether saving and loading are timed too


@one_thread()
def _saving(model: Any) -> Row:
    with tempfile.TemporaryDirectory() as directory:
        return {
            "save_seconds": seconds(lambda: qcompile.save(model, directory)),
            "load_seconds": seconds(lambda: qcompile.load(directory, device=DEVICE)),
        }


def _counts(run: Run, case: Case) -> tuple[int, int]:
    """Where a case gives none, enough steps for `LONG_RUN`."""
    if case.counts:
        return case.counts
    short = 0 if case.tokens > case.batch else 3  # `generate` captures at the third token
    base, longer = (seconds(functools.partial(run, count)) for count in (short, short + 2))
    step = max(longer - base, base / 20, 1e-4) / 2
    return short, short + min(max(round(max(LONG_RUN, base) / step), 2), 254)


def _work(job: Job, building: Any, parent: Connection) -> list[Row]:
    torch.set_grad_enabled(False)
    with building:  # the floats of every model would not fit together
        model, quantizing = build(job.model, job.weights, job.layers, job.vocabulary)
    facts = {"model": job.model, "layers": model.config.num_hidden_layers, "vocabulary": model.config.vocab_size}
    facts |= {"weights": job.weights, "held_bytes": sum(map(tensor_bytes, model.parameters()))}
    facts |= {"quantize_seconds": quantizing} | (_saving(model) if job.is_saved else {})
    rows, runs = [], []
    for case in job.cases:
        prompt, start = torch.randint(1000, (case.batch, case.prompt), device=DEVICE), time.perf_counter()
        runs.append(DRIVERS[case.driver](model, prompt))
        seconds(lambda: runs[-1](case.counts[0] if case.counts else 2))  # noqa: B023
        rows.append(facts | case._asdict() | {"first_call_seconds": time.perf_counter() - start})
        runs[-1](2 if case.tokens > case.batch else 4)  # a second call may compile again
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()

    read = [weight for weight in model.parameters() if weight is not model.get_input_embeddings().weight]
    read += [model.lm_head.weight] * model.config.tie_word_embeddings
    for row, run, case in zip(rows, runs, job.cases, strict=True):
        row["tokens_per_second"] = case.tokens * steps_per_second(run, *_counts(run, case), strict=True)
        row["machine"] = machine(DEVICE)
        if case.tokens == 1 and job.model in MODELS:
            row["share_of_bandwidth"] = (
                sum(map(tensor_bytes, read)) * row["tokens_per_second"] / read_bytes_per_second()
            )
    torch.cuda.empty_cache()  # Or each timed process would keep the 4 GB that measured the bandwidth.
    return rows


def work(job: Job, building: Any, parent: Connection, is_cold: bool) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        if is_cold:
            os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=f"{caches}/triton")
        try:
            parent.send(_work(job, building, parent))
        except Exception:
            print(f"{job} failed:\n{traceback.format_exc(limit=-8)}", flush=True)
            parent.send([])
        parent.recv()  # Exiting takes a core for seconds, which would slow whichever model is timed next.


def run_together(wave: list[Job], given: argparse.Namespace) -> Iterator[Row]:
    context = multiprocessing.get_context("spawn")
    building, pipes = context.Semaphore(given.builders), [context.Pipe() for _ in wave]
    for job, (_, theirs) in zip(wave, pipes, strict=True):
        context.Process(target=work, args=(job, building, theirs, given.cold)).start()
        theirs.close()
    for own in [own for own, _ in pipes if own.recv() == "ready"]:
        own.send("time")
        for row in own.recv():
            share = row.get("share_of_bandwidth")
            print(
                f"{row['model']:14}{row['weights']:28}{row['driver']:28}{row['batch']:2} x {row['prompt']:<5}"
                f"{row['tokens_per_second']:9.1f} tokens/s  {row['held_bytes'] / 1e9:5.2f} GB",
                f" first call {row['first_call_seconds']:3.0f} s",
                f" {share:.0%} of the read bandwidth" if share else "",
                flush=True,
            )
            yield row
    for own, _ in pipes:
        own.send("exit")
    for worker in multiprocessing.active_children():
        worker.join()


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="run only the weights whose name holds one of these")
    parser.add_argument("--jobs", type=int, default=12, help="models at once; 12 of Llama-3-8B need 110 GB, 2 need 45")
    parser.add_argument("--builders", type=int, default=2, help="of those, how many may hold their floats; default: 2")
    parser.add_argument("--cold", action="store_true", help="give each empty caches, to time its first call")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    return parser


def run(groups: list[list[Job]], given: argparse.Namespace) -> None:
    """Jobs of different groups never share the device."""
    groups, rows = [[job for job in group if any(each in job.weights for each in given.only)] for group in groups], []
    for wave in (group[start : start + given.jobs] for group in groups for start in range(0, len(group), given.jobs)):
        for row in run_together(wave, given):
            rows.append(row)
            if given.output:  # at once, so that a run that is cut short leaves what it has measured
                given.output.write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    if len(rows) < sum(len(job.cases) for group in groups for job in group):
        raise SystemExit("some runs failed")
