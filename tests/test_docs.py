"""The Python in the README and the manual runs, with a tiny model in the place of each real one."""

import re
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import qcompile
from support import DEVICE, mlp, randn, tiny_llama

ROOT, SMOL = Path(__file__).parent.parent, "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{i}": code
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


def given_names():
    """What the blocks take for granted."""
    tensors = {"8bit_weight": torch.ones(64, 32).char(), "zeroPoint": torch.zeros(64).char()}
    tensors["scale"] = torch.ones(64)
    state = {"qweight": torch.ones(4, 64).int(), "scales": torch.ones(64), "zeros": torch.ones(64)}
    torch.save(state, "pytorch_model.bin")
    layers = {"skeleton": nn.Linear(32, 64, bias=False), "layer": nn.Linear(32, 64), "outputs": 64, "inputs": 32}
    return {"torch": torch, "qcompile": qcompile, "model": mlp(), "example": randn(2, 128), "tensors": tensors} | layers


@pytest.mark.hub
@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_runs(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, count = re.subn(f"{SMOL}|a/directory-or-hub-id", "tiny", BLOCKS[block].replace('"cuda"', f'"{DEVICE.type}"'))
    if count:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
        tiny_llama(num_hidden_layers=1, vocab_size=len(tokenizer), tie_word_embeddings=True).save_pretrained("tiny")
        tokenizer.save_pretrained("tiny")
    if "init_device_mesh" in code:  # as one rank of torchrun would find it
        torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
        monkeypatch.setenv("WORLD_SIZE", "1")
    try:
        exec(code, given_names())
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
