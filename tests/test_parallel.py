"""Models that span several devices: by tensor parallelism, and by accelerate's `device_map`."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import accelerate
import pytest
import torch

from qcompile.formats.cutting import cut
from qcompile.testing import assert_matches, twin_of
from support import DEVICE, compiled, formats, quantized, random_weight, scheme_format, tiny_llama


@pytest.mark.parametrize("scheme", ["int4", "int3", "nf4", "sparse4", "w8a8", "w4a8"])
@pytest.mark.parametrize(("axis", "matrices"), [(-1, 0), (-2, 0), (-3, 6)])
def test_the_pieces_of_a_weight_have_exactly_its_values(scheme, axis, matrices):
    fmt = scheme_format("int8" if matrices and scheme.startswith("w") else scheme, 72, 288, 128, "cpu")
    weight = random_weight(replace(fmt, matrices=matrices, column_scaled=not matrices), torch.device("cpu"))
    pieces = [cut(weight, axis, index, 3, DEVICE).dequantize().cpu() for index in range(3)]
    assert torch.equal(torch.cat(pieces, axis), weight.dequantize())


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_ranks_give_one_ranks_logits_and_each_holds_half():
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    result = subprocess.run([*command, "--nproc-per-node", "2", script], capture_output=True, text=True, timeout=600)
    assert result.stdout.count("this rank agrees") == 2, result.stderr[-4000:]


SECOND = pytest.param(1, marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))


@pytest.mark.parametrize("elsewhere", ["cpu", "disk", "offloaded", SECOND])
def test_a_device_map_places_packed_weights(elsewhere, tmp_path):
    small, ids, first = quantized(tiny_llama(tie_word_embeddings=True)).cpu(), torch.randint(320, (2, 5)), DEVICE.index
    twin, before = twin_of(small), formats(small)
    if elsewhere == "offloaded":
        accelerate.cpu_offload(small, DEVICE)
    else:
        places = dict.fromkeys(["model.rotary_emb", "model.layers.0", "model.norm"], "cpu" if first is None else first)
        places |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], elsewhere)
        accelerate.dispatch_model(small, places, offload_dir=tmp_path, force_hooks=True)
    assert_matches(twin, small, ids, layers=4)
    assert formats(small) == before or elsewhere == "disk"  # accelerate writes floats there
    if elsewhere == 1:
        assert_matches(twin, compiled(small), ids, layers=4)
        assert torch.cuda.current_device() == 0
