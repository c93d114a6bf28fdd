"""`qcompile bench`. Its speeds are not judged here."""

import json

import pytest

from qcompile.bench import peers
from qcompile.cli.main import main
from support import DEVICE, tiny_llama


@pytest.fixture
def folder(tmp_path):
    tiny_llama(num_hidden_layers=1, max_position_embeddings=64).save_pretrained(tmp_path / "$a_{b$")
    return str(tmp_path / "$a_{b$")  # which matplotlib could take for a formula


def test_it_gives_a_table_a_file_and_a_chart_and_survives_a_peer(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda device: {"broken": lambda model: 1 / 0})
    files = ["--json", str(tmp_path / "a.json"), "--chart", str(tmp_path / "a.svg")]
    assert main(["bench", folder, "--prompt", "8", "--steps", "8", *files]) == 0
    printed, results = capsys.readouterr(), json.loads((tmp_path / "a.json").read_text())["results"]
    floats = ["float32", "bfloat16"] if DEVICE.type == "cpu" else ["float"]
    assert list(results) == [*floats, "qcompile int4"]
    assert [results[floats[0]]["bytes"] / results[name]["bytes"] for name in floats] == [1, 2][: len(floats)]
    assert all(figure > 0 for each in results.values() for figure in each.values())
    ratio = results["qcompile int4"]["bytes"] / results[floats[0]]["bytes"]
    assert 0.15 < ratio < 0.25
    assert f"({ratio:.2f}x)" in printed.out.splitlines()[-1]
    assert "broken is left out, since it failed: division by zero" in printed.err
    assert "decode, tokens/s" in (tmp_path / "a.svg").read_text()


def test_what_cannot_work_is_refused_before_any_timing(folder, capsys):
    assert main(["bench", folder]) == 1
    assert "this takes 196 positions" in capsys.readouterr().err
    for option, path in (("--json", "no/such/a.json"), ("--chart", "a.txt")):
        with pytest.raises(SystemExit):
            main(["bench", folder, option, path])
        assert path in capsys.readouterr().err
