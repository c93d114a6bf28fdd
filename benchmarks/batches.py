"""Batched decode and prefill of Llama-3-8B with random weights, beside bfloat16 under Inductor in a CUDA graph.

python benchmarks/batches.py --output benchmarks/results/batches.json
"""

from decode import BEST, HEADLINE
from models import Case, Job, parser_for, run

PREFILL = Case("prefill", 2048, counts=(2, 10))
WEIGHTS = ("bfloat16", "qcompile int4")
DECODING = [Job(HEADLINE, weights, (BEST._replace(batch=batch),)) for batch in (16, 64) for weights in WEIGHTS]
PREFILLS = [Job(HEADLINE, each, (PREFILL,)) for each in (*WEIGHTS, "qcompile fp8", "qcompile w8a8", "qcompile w4a8")]

if __name__ == "__main__":
    run([DECODING, PREFILLS], parser_for(__doc__).parse_args())  # each group fits in 80 GB
