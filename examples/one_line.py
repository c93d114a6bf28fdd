"""Compile a model with one line, see what was done, then free its floats."""

import torch
from torch import nn

import qcompile

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).to(device, torch.bfloat16)
x = torch.randn(4, 512, device=device, dtype=torch.bfloat16)

fast = torch.compile(model, backend="qcompile")
print(qcompile.explain(model, x))
print("against the float model:", qcompile.compare(model, fast, x))

qcompile.quantize(model, x)
print("against the dequantized twin:", qcompile.compare(qcompile.dequantize(model), fast, x))
