"""Decode speed at batch 1, beside torchao and bfloat16, on transformers models with random weights.

pip install torchao==0.17.0
python benchmarks/decode.py --cold --jobs 5 --output benchmarks/results/decode.json
"""

from models import Case, Job, parser_for, run
from shapes import MODELS

HEADLINE = "Llama-3-8B"
OURS, BEST = Case("qcompile.generate"), Case("one CUDA graph")
HEADLINE_JOBS = [
    Job(HEADLINE, "torchao int4", (BEST,)),
    Job(HEADLINE, "qcompile int4", (OURS, Case("qcompile.generate, sampling"), OURS._replace(prompt=8192))),
    Job(HEADLINE, "torchao int4", (BEST._replace(prompt=8192),)),
    Job(HEADLINE, "torchao int4", (Case("model.generate"),)),
    Job(HEADLINE, "qcompile int4", (Case("model.generate"),)),
    Job(HEADLINE, "qcompile int4", (Case("reduce-overhead loop"),)),
    Job(HEADLINE, "qcompile int8", (OURS,)),
    Job(HEADLINE, "bfloat16", (BEST,)),
    Job(HEADLINE, "qcompile GPTQ", (OURS,)),
    Job(HEADLINE, "qcompile GPTQ, act-order", (OURS,)),
]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--layers", type=int, default=16, help=f"of each model but {HEADLINE}, which is whole")
    given = parser.parse_args()
    others = [
        Job(model, weights, (case,), given.layers)
        for model in given.models
        if model != HEADLINE
        for weights, case in (("torchao int4", BEST), ("qcompile int4", OURS))
    ]
    run([HEADLINE_JOBS if HEADLINE in given.models else [], others], given)


if __name__ == "__main__":
    main()
