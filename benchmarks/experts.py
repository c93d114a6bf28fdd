"""A mixture of experts with random weights, beside each bfloat16 path that transformers has for it.

python benchmarks/experts.py --output benchmarks/results/experts.json
"""

from batches import PREFILL
from decode import BEST, OURS
from models import Job, parser_for, run

MODEL = "Qwen3-30B-A3B"
SERVING = BEST._replace(batch=16)
RUNS = [
    ("qcompile int4", (OURS,)),
    ("bfloat16, batched_mm", (BEST,)),
    ("bfloat16, batched_mm, tuned", (BEST,)),
    ("bfloat16, grouped_mm", (BEST, SERVING)),
    ("qcompile int4, grouped_mm", (BEST, SERVING)),
    ("bfloat16, grouped_mm", (PREFILL,)),
    ("qcompile int4, grouped_mm", (PREFILL,)),
]

if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=12, help="of the model's 48")
    given = parser.parse_args()
    run([[Job(MODEL, weights, cases, given.layers) for weights, cases in RUNS]], given)
