"""Batched decode and prefill of Llama-3-8B with random weights, beside bfloat16 under Inductor in a CUDA graph.

python benchmarks/batches.py --output benchmarks/results/batches.json
"""

from decode import BEST, HEADLINE
from models import Case, Job, parser_for, run

PREFILL = Case("prefill", 2048, counts=(2, 10))
CASES = (BEST._replace(batch=16), BEST._replace(batch=64), PREFILL)
JOBS = [Job(HEADLINE, weights, (case,)) for case in CASES for weights in ("bfloat16", "qcompile int4")]
JOBS += [Job(HEADLINE, f"qcompile {scheme}", (PREFILL,)) for scheme in ("fp8", "w8a8", "w4a8")]

if __name__ == "__main__":
    run([JOBS[:4], JOBS[4:]], parser_for(__doc__).parse_args())  # decoding, then prefill: each fits in 80 GB
