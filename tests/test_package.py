"""The package as a user gets it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

ONE_LINER = """
import sys, torch
model, x = torch.nn.Linear(128, 64), torch.randn(2, 128)
with torch.no_grad():
    error = (torch.compile(model, backend="qcompile")(x) - model(x)).norm() / model(x).norm()
assert 0.02 < error < 0.2, error
assert sys.modules["qcompile"].__file__.startswith(sys.argv[1])
"""

NO_SIDE_EFFECTS = """
import os, torch, torch._dynamo.config as dynamo, torch._inductor.config as inductor, torch._inductor.compile_fx
def settings():
    return dynamo.get_config_copy(), inductor.get_config_copy(), dict(os.environ), torch.get_rng_state().tolist()
before = settings()
import qcompile, qcompile.backend.entry, qcompile.testing, sys
assert settings() == before
assert not torch.cuda.is_initialized() and "transformers" not in sys.modules
"""


def run(*arguments, **settings):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **settings)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.hub
def test_the_wheel_is_pure_python_and_the_one_liner_needs_no_import(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("qcompile-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        archive.extractall(site)
    assert {"qcompile/kernels/few_rows.py", "qcompile/passes/fold_linear.py"} <= set(names)
    assert all(name.startswith("qcompile") for name in names)
    run("-c", ONE_LINER, site, cwd=site, env=os.environ | {"PYTHONPATH": str(site)})


def test_importing_changes_no_setting():
    run("-c", NO_SIDE_EFFECTS)


@pytest.mark.parametrize("example", ["one_line.py", "custom_pass.py"])
def test_an_example_runs(example):
    assert "int4" in run(ROOT / "examples" / example)


@pytest.mark.hub
def test_the_chat_example_answers_both_turns():
    """Eagerly: compiling this model's step takes a minute, and the command's test does that."""
    eagerly = "import runpy, sys, torch; torch.compiler.set_stance('force_eager'); runpy.run_path(sys.argv[1])"
    answers = run("-c", eagerly, ROOT / "examples" / "chat.py")
    assert "Paris" in answers
    assert "Rome" in answers
