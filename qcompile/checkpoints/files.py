"""A checkpoint's files, and its tensors by name. Only headers are read until a tensor is asked for."""

import contextlib
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

LARGEST_JSON = 2**26
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class CheckpointError(ValueError):
    """A checkpoint is damaged, does not fit its model, or is of a kind that is not read."""


@contextlib.contextmanager
def blaming(where: object) -> Iterator[None]:
    """Settings and shapes come from a file, so whatever they make go wrong is that file's fault."""
    try:
        yield
    except (CheckpointError, torch.OutOfMemoryError):
        raise
    except KeyError as error:
        raise CheckpointError(f"{where}: {error} is missing") from error
    except (
        ValueError, TypeError, AttributeError, IndexError, ArithmeticError, RuntimeError, EOFError,
        pickle.UnpicklingError, safetensors.SafetensorError,
    ) as error:  # fmt: skip
        raise CheckpointError(f"{where}: {error}") from error


def is_plain_name(name: object) -> bool:
    return isinstance(name, str) and name not in ("", ".", "..") and not set(name) & set("/\\\0")


def read_json(path: Path) -> dict[str, Any]:
    with blaming(path):
        if path.stat().st_size > LARGEST_JSON:
            raise ValueError(f"it is larger than {LARGEST_JSON:,} bytes")
        found = json.loads(path.read_bytes())
        if not isinstance(found, dict):
            raise ValueError("expected a JSON object")
        return found


@dataclass(frozen=True)
class Folder:
    """A directory, or else a repository on the Hugging Face hub."""

    name: str

    @staticmethod
    def of(given: str | PathLike[str]) -> "Folder":
        """Refuses a path that does not exist and could be no hub id."""
        is_path = isinstance(given, PathLike) or given.startswith((".", "/", "~")) or given.count("/") > 1
        if is_path and not Path(given).is_dir():
            raise FileNotFoundError(f"{given} is neither a directory nor a file that holds a model")
        return Folder(fspath(given))

    def find(self, file: str) -> Path | None:
        if not is_plain_name(file):
            raise CheckpointError(f"{self.name}: {file!r} is not a file of this directory")
        if Path(self.name).is_dir():
            return path if (path := Path(self.name, file)).is_file() else None
        from transformers.utils import cached_file  # an extra

        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None

    def need(self, file: str, why: str = "") -> Path:
        if path := self.find(file):
            return path
        raise CheckpointError(f"{self.name}: {file} is missing{why}")

    def json(self, *files: str) -> dict[str, Any]:
        """The first that is there, or else nothing."""
        return next((read_json(path) for path in map(self.find, files) if path), {})


class Entry(NamedTuple):
    file: object
    name: str  # as it is there
    read: Callable[[], Tensor]  # The tensor may be mapped from its file.

    def __str__(self) -> str:
        return f"{self.file}, {self.name}"


Tensors = dict[str, Entry]


def given_tensors(state: Mapping[str, Any], file: object = "the state dict") -> Tensors:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise CheckpointError(f"{file}: expected a mapping of names to tensors")

    def entry(name: str) -> Entry:
        if not isinstance(tensor := state[name], Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise CheckpointError(f"{file}, {name}: expected a dense tensor with values, found {type(tensor).__name__}")
        return Entry(file, name, tensor.detach)

    return {name: entry(name) for name in state}


def file_tensors(path: Path) -> Tensors:
    with blaming(path):
        if path.suffix != ".safetensors":
            return given_tensors(torch.load(path, map_location="cpu", weights_only=True), path)

        def entry(name: str) -> Entry:
            def read() -> Tensor:  # The file is opened each time, so that pages stay mapped no longer than the tensor.
                with blaming(f"{path}, {name}"), safetensors.safe_open(path, "pt") as file:
                    return file.get_tensor(name)

            return Entry(path, name, read)

        with safetensors.safe_open(path, "pt") as file:
            return {name: entry(name) for name in file.keys()}  # noqa: SIM118


def _sharded_tensors(folder: Folder, index: Path) -> Tensors:
    with blaming(index):
        places = read_json(index)["weight_map"]
        paths = {file: folder.need(file, f"; {index.name} has {name} there") for name, file in places.items()}
    shards = {file: file_tensors(path) for file, path in paths.items()}
    for name, file in places.items():
        if name not in shards[file]:
            raise CheckpointError(f"{paths[file]}, {name}: it is missing, though {index.name} has it there")
    return {name: shards[file][name] for name, file in places.items()}


def folder_tensors(folder: Folder, named: str | None = None) -> Tensors:
    """`named` is the file that the config gives, if any."""
    path = folder.need(named) if named else next(filter(None, map(folder.find, WEIGHT_FILES)), None)
    if path is None and len(others := list(Path(folder.name).glob("*.safetensors"))) == 1:
        path = others[0]  # as auto-gptq names it
    if path is None:
        what = "it has none of" if Path(folder.name).is_dir() else "it is no directory, nor a hub model with any of"
        raise CheckpointError(f"{folder.name}: {what} {', '.join(WEIGHT_FILES)}")
    return _sharded_tensors(folder, path) if path.suffix == ".json" else file_tensors(path)
