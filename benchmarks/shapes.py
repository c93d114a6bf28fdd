"""What the benchmarks run: the device, the schemes, and the published sizes of models that get random weights."""

from typing import Any

import torch

from qcompile.bench import peers
from qcompile.formats import format

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CPU_DTYPES = list(peers.floats(torch.device("cpu")))
DTYPES = ["bfloat16"] if DEVICE == "cuda" else CPU_DTYPES  # of the float models; quantized ones have the first
SCHEMES = [each for each in format.SCHEMES if each not in ("w8a8-global", "fp4", "e2m1")]  # which have others' kernels


def _sizes(
    family: str, layers: int, hidden: int, inner: int, heads: int, key_heads: int, vocabulary: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": hidden // heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": 16384,
    } | rest


MODELS = {
    "Llama-3-8B": _sizes("llama", 32, 4096, 14336, 32, 8, 128256),
    "Qwen2.5-7B": _sizes("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "Qwen3-8B": _sizes("qwen3", 36, 4096, 12288, 32, 8, 151936),
    "Mistral-7B": _sizes("mistral", 32, 4096, 14336, 32, 8, 32000, sliding_window=4096),
    "Gemma-2-9B": _sizes("gemma2", 42, 3584, 14336, 16, 8, 256000, head_dim=256),
    "Phi-3-mini": _sizes("phi3", 32, 3072, 8192, 32, 32, 32064, sliding_window=2047, max_position_embeddings=4096),
    "Llama-3.2-1B": _sizes("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True),
}
UNTUNED = {  # No GPU tile was chosen on these. The CPU's row thresholds were, on linears near the first two's.
    "Qwen3-0.6B": _sizes("qwen3", 28, 1024, 3072, 16, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "Qwen3-4B": _sizes("qwen3", 36, 2560, 9728, 32, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "Qwen3-14B": _sizes("qwen3", 40, 5120, 17408, 40, 8, 151936),
}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
MIXTURES = {"Qwen3-30B-A3B": _sizes("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, head_dim=128, **_EXPERTS)}


def linears(name: str) -> list[tuple[int, int]]:
    """`(N, K)` of a layer's four linears, with q, k and v as one, and gate and up as one."""
    sizes = MODELS[name]
    hidden, inner = sizes["hidden_size"], sizes["intermediate_size"]
    queries, keys = (sizes[count] * sizes["head_dim"] for count in ("num_attention_heads", "num_key_value_heads"))
    return [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]
