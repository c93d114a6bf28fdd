import pytest
import torch
from torch import nn

import qcompile
from qcompile.testing import assert_matches, twin_of
from support import DEVICE, Function, compiled, quantized

IDS = torch.tensor([[1, 2]], device=DEVICE)


def language_model():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 64), nn.Linear(64, 100, bias=False)).to(DEVICE)
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "graph",
    [
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (IDS,)),
        lambda model: torch.export.export(model, (IDS,)).run_decompositions(),
        lambda model: torch.export.export(model, (IDS,)).module(),
        lambda model: quantized(model, IDS),
        lambda model: torch.export.export(quantized(model, IDS), (IDS,)),
        lambda model: qcompile.rewrite(model, IDS),
    ],
    ids=["symbolic_trace", "export", "decomposed", "exported module", "quantized", "quantized export", "rewritten"],
)
def test_every_kind_of_graph_is_rewritten_and_drops_its_floats(graph):
    model = language_model()
    before = model(IDS)
    rewritten = qcompile.rewrite(graph(model), IDS)
    assert isinstance(rewritten, torch.fx.GraphModule)
    assert_matches(twin_of(model, IDS), rewritten, IDS, layers=2)
    assert [name for name, _ in rewritten.named_parameters()] == ["1.bias"]
    assert sum(name.endswith("codes") for name, _ in rewritten.named_buffers()) == 2
    assert torch.equal(model(IDS), before)


def test_a_traced_graph_still_takes_other_sizes_and_can_be_compiled():
    model = language_model()
    rewritten = qcompile.rewrite(torch.fx.symbolic_trace(model), IDS)
    ids = torch.randint(100, (3, 7), device=DEVICE)
    assert_matches(twin_of(model, IDS), rewritten, ids, layers=2)
    assert_matches(twin_of(model, IDS), compiled(rewritten), ids, layers=2)


def test_the_graph_that_was_given_is_left_as_it_was():
    model = Function(lambda m, x: {"y": x @ m.w}, w=(64, 64))
    x = torch.randn(2, 64)
    exported = torch.export.export(model, (x,))
    text = str(exported.graph)
    assert qcompile.rewrite(exported)(x).keys() == {"y"}
    assert str(exported.graph) == text
    assert torch.equal(exported.module()(x)["y"], model(x)["y"])
