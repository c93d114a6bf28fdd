"""A mixture of experts with random weights, beside each bfloat16 path that transformers has for it.

python benchmarks/experts.py --jobs 5 --output benchmarks/results/experts.json
"""

from batches import PREFILL
from decode import BEST, OURS
from models import Job, parser_for, run

MODEL = "Qwen3-30B-A3B"
RUNS = [("qcompile int4", OURS), ("bfloat16, batched_mm", BEST), ("bfloat16, batched_mm, tuned", BEST)]
RUNS += [
    (f"{weights}, grouped_mm", case)
    for case in (BEST, BEST._replace(batch=16), PREFILL)
    for weights in ("bfloat16", "qcompile int4")
]

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of the model's 48")
    given = parser.parse_args()
    run([[Job(MODEL, weights, (case,), given.layers) for weights, case in RUNS]], given)
