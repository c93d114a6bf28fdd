"""The time and memory that quantizing Llama-3-8B takes on a GPU. Weights and calibration tokens are random.

python benchmarks/quantizing.py
"""

import time

import torch
from decode import HEADLINE
from drivers import floats

import qcompile

if __name__ == "__main__":
    tokens = [{"input_ids": row, "use_cache": False} for row in torch.randint(100_000, (32, 1, 512))]
    for label, calibration in [("by default", None), ("on 16,384 tokens", tokens)]:
        model = floats(HEADLINE)
        torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        qcompile.quantize(model, calibration=calibration)
        torch.cuda.synchronize()
        print(f"{label}: {time.perf_counter() - start:.1f} s, at most {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
        del model
