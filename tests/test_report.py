import copy
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import qcompile
from qcompile.plan.page import fold, kind_of
from qcompile.plan.report import held_bytes
from support import Function, mlp, quantized, randn, relative_error, tiny_llama


def test_the_report_tells_what_quantize_then_does():
    model = tiny_llama(tie_word_embeddings=True)
    report, after = qcompile.explain(model, exclude=["*.k_proj"]), quantized(model, exclude=["*.k_proj"])
    assert report.quantized_bytes == sum(map(held_bytes, after.parameters()))
    assert report.backend_bytes == report.model_bytes + sum(row.bytes for row in report.weights if not row.reason)
    assert report.coverage == pytest.approx(
        1 - 2 * 64 * 128 / sum(p.numel() for p in model.parameters() if p.ndim == 2)
    )
    row = report.weights[1]
    assert row[:3] == ("model.layers.0.self_attn.q_proj.weight", (128, 128), "int4/g128")
    decoded = after.get_parameter(row.name).dequantize()
    assert row.error == pytest.approx(relative_error(decoded, model.get_parameter(row.name).detach()), rel=1e-4)
    assert "left: it is excluded by '*.k_proj'" in str(report)
    assert "floats and codes together" in str(report)
    assert not report.notes
    assert qcompile.explain(after).coverage == report.coverage


def test_explaining_changes_neither_the_model_nor_the_example_nor_the_random_state():
    model = Function(
        lambda m, x: m.net(x.relu_()), net=nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout())
    )
    x = torch.randn(4, 64)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert qcompile.explain(model, x).coverage == 1
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)


def test_a_graph_break_is_reported():
    model = Function(lambda m, x: m.fc(x if x.sum() > 0 else -x), fc=nn.Linear(64, 64))
    assert "the backend alone sees less" in str(qcompile.explain(model, torch.randn(1, 64)))


def test_the_report_says_why_there_is_nothing_to_rewrite():
    report = qcompile.explain(nn.LayerNorm(8), torch.randn(8))
    assert (report.coverage, report.diff) == (0, "")
    assert "nothing to rewrite: the model has no matrix among its parameters" in str(report)


def test_names_stay_text_in_the_page(tmp_path):
    model = nn.Sequential()
    model.add_module("<script>é", nn.Linear(64, 64))
    qcompile.explain(model, torch.randn(1, 64)).to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;é.weight" in page
    assert "<script>" not in page


def test_compare_measures_a_known_difference_and_never_overlooks_nan():
    model, x = mlp(), randn(4, 128)
    assert qcompile.compare(model, model, x) == (0, 0, 1)
    assert qcompile.compare(model, lambda x: 1.25 * model(x), [x, 2 * x]).relative_error == pytest.approx(0.25)
    assert qcompile.compare(model, lambda x: model(x) * torch.nan, x).relative_error == torch.inf
    with pytest.raises(ValueError, match="same shapes"):
        qcompile.compare(model, lambda x: model(x)[:1], x)


def test_the_page_folds_repeated_blocks_and_fetches_nothing(tmp_path):
    qcompile.explain(tiny_llama(num_hidden_layers=5), exclude=["*.k_proj"]).to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<summary>5 times</summary>") == 2
    assert "<td>model.layers.*.self_attn.k_proj.weight</td><td>5</td><td>stays float</td>" in page
    assert not re.search(r"src=|href=|url\(|<script", page)


@given(st.lists(st.sampled_from(["f(a.0.b)", "f(a.1.b)", "g(a.2.c)", "add"]), max_size=40))
def test_folding_loses_no_op(lines):
    assert [kind_of(op) for run, count in fold(lines) for op in run * count] == list(map(kind_of, lines))
