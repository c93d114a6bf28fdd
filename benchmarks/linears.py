"""Times one decoder layer's four linears beside cuBLAS, Humming and bitsandbytes, with L2 cold.

pip install humming-kernels==0.1.22 bitsandbytes
python benchmarks/linears.py --output benchmarks/results/linears.json
"""

import argparse
import functools
import itertools
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from shapes import MODELS, SCHEMES, linears
from timing import read_bytes_per_second, replay_microseconds
from torch import Tensor, nn

import qcompile
from qcompile.bench.peers import nf4_linear

ROWS = [1, 2, 3, 4, 8, 16, 17, 32, 33, 64, 128, 129, 256, 384, 512, 640, 768, 1024, 2048, 4096, 8192]
LAYERS = 4  # distinct sets of weights in one graph: several times any L2


def _float(N: int, K: int) -> nn.Linear:
    return nn.Linear(K, N, bias=False, device="cuda", dtype=torch.bfloat16)


def _ours(N: int, K: int, **options: object) -> nn.Module:
    layer = _float(N, K)
    return qcompile.quantize(layer, layer.weight[:1].detach(), **options)


def _humming(N: int, K: int, dtype: str, group_size: int) -> nn.Module:
    from humming.layer import HummingLayer

    config = {"dtype": dtype, "group_size": group_size}
    layer = HummingLayer(shape_n=N, shape_k=K, torch_dtype=torch.bfloat16, weight_config=config).cuda()
    layer.load_from_unquantized(_float(N, K).weight.detach())
    layer.transform()
    return layer


CONTENDERS: dict[str, Callable[[int, int], nn.Module]] = {
    "cuBLAS bf16": _float,
    "Humming int4": lambda N, K: _humming(N, K, "int4", 128),
    "Humming int8, per row": lambda N, K: _humming(N, K, "int8", 0),
    "bitsandbytes nf4": lambda N, K: nf4_linear(_float(N, K)),
    **{f"qcompile {scheme}": functools.partial(_ours, scheme=scheme) for scheme in SCHEMES},
    "qcompile nf4": functools.partial(_ours, scheme="nf4", group_size=64),  # bitsandbytes' blocks
}


def _input(rows: int, K: int) -> Tensor:
    return torch.randn(rows, K, device="cuda", dtype=torch.bfloat16)


@torch.no_grad()
def warm(job: tuple[str, tuple[int, int], list[int]]) -> None:
    """Fills a contender's cache of compiled kernels."""
    contender, shape, row_counts = job
    layer = CONTENDERS[contender](*shape)
    for rows in row_counts:
        layer(_input(rows, shape[1]))


@torch.no_grad()
def measure(contender: str, model: str, row_counts: list[int]) -> dict[int, float]:
    layers = [(CONTENDERS[contender](N, K), K) for N, K in linears(model) * LAYERS]

    def microseconds(rows: int) -> float:
        inputs = {K: _input(rows, K) for _, K in layers}
        walk = layers * (2 if rows < 1024 else 1)
        return 4 * replay_microseconds(lambda: all(layer(inputs[K]) is not None for layer, K in walk)) / len(walk)

    return {rows: microseconds(rows) for rows in row_counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["Llama-3-8B", "Qwen3-8B"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--jobs", type=int, default=8, help="processes that compile kernels first; 0 for none")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    given = parser.parse_args()
    if given.jobs:
        shapes = {shape for model in given.models for shape in linears(model)}
        ours = [name for name in given.contenders if name.startswith("qcompile")]  # Humming takes every core by itself
        jobs = [(name, shape, given.rows) for name, shape in itertools.product(ours, shapes)]
        with ProcessPoolExecutor(given.jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(warm, jobs))
    results = {"card": torch.cuda.get_device_name(), "read_bytes_per_second": read_bytes_per_second()}
    print(f"{results['card']}, reads {results['read_bytes_per_second'] / 1e12:.2f} TB/s; microseconds a layer")
    for model in given.models:
        print(f"{model + ', rows':24}" + "".join(f"{rows:8}" for rows in given.rows))
        for contender in given.contenders:
            times = results.setdefault(model, {})[contender] = measure(contender, model, given.rows)
            print(f"{contender:24}" + "".join(f"{time:8.1f}" for time in times.values()), flush=True)
            if given.output:
                given.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
