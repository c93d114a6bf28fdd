"""What the command says, and returns, when it cannot go on."""

import sys

import pytest
import torch

import qcompile_command
from qcompile.cli import explain
from qcompile.cli.main import main


def interrupt(*_):
    raise KeyboardInterrupt


def test_ctrl_c_is_quiet(monkeypatch):
    monkeypatch.setattr(explain, "run", interrupt)
    monkeypatch.setattr(sys, "argv", ["qcompile", "explain", "model"])
    assert qcompile_command.main() == 130


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_too_little_memory_is_one_line(device, monkeypatch, capsys):
    monkeypatch.setattr(explain, "run", lambda _: torch.empty(2**55, device=device))
    assert main(["explain", "model"]) == 1
    assert capsys.readouterr().err.startswith("qcompile: there is too little memory for model.")


@pytest.mark.parametrize("device", ["cuda:99", "xpu:9", "meta"])
def test_a_device_that_is_not_there_is_refused(device, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["explain", "model", "--device", device])
    assert f"there is no GPU {device!r}" in capsys.readouterr().err


def test_a_missing_extra_or_folder_is_named_before_anything_is_loaded(tmp_path, monkeypatch, capsys):
    arguments = ["export", str(tmp_path / "missing"), str(tmp_path / "out")]
    assert main(arguments) == 1
    assert "missing is neither a directory" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert main(arguments) == 1
    assert "[onnxruntime]" in capsys.readouterr().err
