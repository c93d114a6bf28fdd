"""Teaches transformers' `from_pretrained` our format, as soon as transformers loads its own quantizers.

Importing transformers takes seconds, so that is left to the program.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    importlib.import_module("qcompile.checkpoints.hf_quantizer")


class _AfterImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        plain = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            plain(module)
            _register()

        spec.loader.exec_module = exec_module
        return spec


def install() -> None:
    if REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterImport())
