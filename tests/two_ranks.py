"""One rank of `test_parallel.py`. Run as `torchrun --nproc-per-node 2 two_ranks.py`."""

import copy
import tempfile

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import qcompile
from qcompile.plan.report import held_bytes
from qcompile.testing import assert_matches
from support import compiled, formats, mlp, quantized, relative_error, tiny_llama


def size(model):
    return sum(held_bytes(each) for each in model.parameters() if isinstance(each, qcompile.QuantizedWeight))


def check(mesh, model, compiles=False, **options):
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector.data.normal_(1, 0.1)
    whole, ids = quantized(model, **options), torch.randint(320, (2, 5)).to(model.device)
    own = qcompile.shard(copy.deepcopy(whole), mesh)
    assert formats(own).keys() == formats(whole).keys()
    assert size(own) < 0.55 * size(whole)
    assert_matches(qcompile.dequantize(whole), own, ids, layers=8)
    if compiles:
        assert_matches(qcompile.dequantize(whole), compiled(own, fullgraph=True), ids, layers=8)
        settings = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
        out = qcompile.generate(own, ids[:1], **settings)
        assert relative_error(out.logits[-1], whole(out.sequences[:, :-1]).logits[:, -1]) < 0.02
    x = torch.randn(1, 3, model.config.hidden_size).to(model.device).requires_grad_()
    found, exact = (torch.autograd.grad(each(inputs_embeds=x).logits.square().sum(), x)[0] for each in (own, whole))
    assert relative_error(found, exact) < 0.03
    return own


def main():
    on_gpus = torch.cuda.device_count() > 1
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (2,))
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}  # A cut halves a group of 128.
    own = check(mesh, tiny_llama(**sizes, attention_bias=True).to(mesh.device_type), compiles=True)
    check(mesh, tiny_llama(**sizes, family="Phi3", tie_word_embeddings=True).to(mesh.device_type), scheme="nf4")
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    check(mesh, tiny_llama(**sizes, **experts, family="Qwen3Moe").to(mesh.device_type))

    with tempfile.TemporaryDirectory() as directory, pytest.raises(ValueError, match="only this rank's share"):
        qcompile.save(own, directory)
    for model, options, message in [
        (tiny_llama(num_key_value_heads=1), {}, "num_key_value_heads is 1"),
        (
            tiny_llama(num_hidden_layers=1),
            {"scheme": "e8p"},
            "q_proj.weight cannot be shared by 2 ranks: it is rotated",
        ),
    ]:
        small = quantized(model, **options)
        before = size(small)
        with pytest.raises(ValueError, match=message):
            qcompile.shard(small, mesh)
        assert size(small) == before

    spread, x = parallelize_module(mlp().to(mesh.device_type)[:1], mesh, {"0": ColwiseParallel()}), torch.randn(2, 128)
    for attempt in (lambda: qcompile.quantize(spread, x), lambda: compiled(spread)(x.to(mesh.device_type))):
        with pytest.raises(Exception, match=r"is a DTensor.*qcompile\.shard"):
            attempt()
    print("this rank agrees")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
