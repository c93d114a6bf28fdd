"""Llama-3-8B at its real size, with random weights."""

import gc

import pytest
import torch

import qcompile
from qcompile.testing import tolerance
from support import compiled, relative_error, tiny_llama

pytestmark = pytest.mark.gpu
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


@torch.no_grad()
def test_llama_3_8b_matches_its_twin_on_the_tuned_kernel_and_fits_in_5_2_gb():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    gc.collect()
    before = torch.cuda.memory_allocated()
    with torch.device("cuda"):
        model = tiny_llama(torch.bfloat16, **SIZES, num_hidden_layers=32, vocab_size=128256)
    ids, fast = torch.randint(128256, (2, 1), device="cuda"), compiled(model)
    logits = fast(ids, use_cache=False).logits
    with torch.profiler.profile() as profile:
        fast(ids, use_cache=False)
    assert sum("few_rows_kernel" in event.name for event in profile.events()) == 4 * 32 + 1
    qcompile.quantize(model)
    gc.collect()
    held = torch.cuda.memory_allocated() - before
    error = relative_error(logits, qcompile.dequantize(model)(ids, use_cache=False).logits)
    print(f"{held / 1e9:.2f} GB after quantize; {error:.4f} from the twin")
    assert held < 5.2e9
    assert error < tolerance(torch.bfloat16, "cuda", layers=32)
