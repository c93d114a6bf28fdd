"""Add a pass of your own, look at its graph diff, and run it without Inductor."""

import torch
from torch import nn

import qcompile
from qcompile.plan import Program
from qcompile.testing import graph_diff


def approximate_gelu(program: Program) -> None:
    """Runs after the built-in passes, which have already taken the GELU into the linear's kernel."""
    for node in program.calls(torch.ops.qcompile.fused_linear.default):
        if node.kwargs.get("activation") == "gelu":
            node.update_kwarg("activation", "gelu_tanh")


model = nn.Sequential(nn.Linear(128, 256), nn.GELU())
x = torch.randn(2, 128)

print(graph_diff(model, x, of=approximate_gelu))
rewritten = qcompile.rewrite(torch.fx.symbolic_trace(model), x, passes=[approximate_gelu])
print(qcompile.compare(model, rewritten, x))
