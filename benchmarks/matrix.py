"""Every scheme through every interface, on a small and a large model, and how `int4` grows.

    python benchmarks/matrix.py --builders 5 --output benchmarks/results/matrix_gpu.json
    CUDA_VISIBLE_DEVICES= python benchmarks/matrix.py --jobs 2 --output benchmarks/results/matrix_cpu.json

A model keeps its widths, and the same share of its layers and of its vocabulary. `tables.py` prints the results.
"""

from models import Case, Job, parser_for, run
from shapes import DEVICE, DTYPES, SCHEMES, UNTUNED

LAYERS = {"Qwen3-0.6B": 7, "Qwen3-14B": 5} if DEVICE == "cuda" else {"Qwen3-0.6B": 3, "Qwen3-4B": 1}
PROMPT = 512 if DEVICE == "cuda" else 128
# On a GPU, enough steps to outweigh the variation in reading the prompt, and few enough for one size of cache.
COUNTS = dict.fromkeys(["qcompile.generate", "command line"], (8, 504)) if DEVICE == "cuda" else {}
PREFILLS = tuple(Case(driver, PROMPT, counts=None) for driver in ("eager prefill", "compiled prefill"))
PREFILLS += (Case("prefill", PROMPT, counts=None),) * (DEVICE == "cuda")


def _decoding(*drivers: str) -> tuple[Case, ...]:
    prompt = PROMPT if DEVICE == "cuda" else 16
    return tuple(Case(driver, prompt, counts=COUNTS.get(driver)) for driver in drivers)


def _schemes(model: str, layers: int) -> list[Job]:
    vocabulary = UNTUNED[model]["vocab_size"] * layers // UNTUNED[model]["num_hidden_layers"] // 64 * 64
    shared = (*PREFILLS, *_decoding("eager loop", "reduce-overhead loop"))
    floats = shared + _decoding(*["one CUDA graph"] * (DEVICE == "cuda"))
    ours = shared + _decoding("qcompile.generate", "command line", *["ONNX"] * (DEVICE == "cpu"))
    return [
        *(Job(model, dtype, floats, layers, vocabulary) for dtype in DTYPES),
        *(Job(model, f"qcompile {scheme}", ours, layers, vocabulary, True) for scheme in SCHEMES),
    ]


def _growth(layers: int = 2, vocabulary: int = 16000, prompt: int = 2 * PROMPT) -> Job:
    cases = (
        Case("qcompile.generate", prompt, counts=COUNTS.get("qcompile.generate", (3, 131))),
        Case("eager prefill", prompt, counts=None),
        *_decoding(*["ONNX"] * (DEVICE == "cpu")),
    )
    return Job("Qwen3-0.6B", "qcompile int4 growing", cases, layers, vocabulary, True)


if __name__ == "__main__":
    growth = [_growth(), _growth(prompt=20 * PROMPT), _growth(vocabulary=160000), _growth(layers=20)]
    parser = parser_for(__doc__)
    parser.set_defaults(jobs=15, builders=6)
    run([[job for each in LAYERS.items() for job in _schemes(*each)] + growth], parser.parse_args())
