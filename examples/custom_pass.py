"""Add a pass of your own, look at its graph diff, and run it without Inductor."""

import torch
from torch import nn

import qcompile
from qcompile.plan import Program
from qcompile.testing import graph_diff


def approximate_gelu(program: Program) -> None:
    for node in program.calls(torch.ops.aten.gelu.default):
        node.update_kwarg("approximate", "tanh")


model = nn.Sequential(nn.Linear(128, 256), nn.GELU())
x = torch.randn(2, 128)

print(graph_diff(model, x, passes=[approximate_gelu]))
rewritten = qcompile.rewrite(torch.fx.symbolic_trace(model), x, passes=[approximate_gelu])
print(qcompile.compare(model, rewritten, x))
