"""Replaces a save in one step, and touches no file that a save did not write.

All is first written to a hidden directory. The weights move up under names that no earlier save has, and then
`config.json`, which names them, is replaced: that is the one step. The tokenizer's files follow, and the old weights
go. If the process dies before those, the next `load` or `save` finishes the job.
"""

import contextlib
import filecmp
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from qcompile.checkpoints.files import is_plain_name, read_json
from qcompile.checkpoints.native import METHOD, check_version

CONFIG, STAGE = "config.json", ".qcompile-saving-"


def _own(config: dict[str, Any]) -> dict[str, Any]:
    """The record of the save that wrote a config; empty if none did."""
    settings = config.get("quantization_config")
    return settings if isinstance(settings, dict) and settings.get("quant_method") == METHOD else {}


def _files(settings: dict[str, Any], key: str) -> set[str]:
    return set(filter(is_plain_name, settings.get(key, ()))) - {CONFIG}


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _stage_of(directory: Path, settings: dict[str, Any]) -> Path | None:
    stage = directory / f"{STAGE}{settings.get('id')}"
    return (
        stage
        if re.fullmatch("[0-9a-f]{8}", str(settings.get("id"))) and stage.is_dir() and not stage.is_symlink()
        else None
    )


def finish(directory: Path, config: dict[str, Any]) -> None:
    """What is left of a save once its config is in place. Another process may be doing the same."""
    if stage := _stage_of(directory, _own(config)):
        for name in _files(_own(config), "files"):
            with contextlib.suppress(FileNotFoundError):
                if (stage / name).is_dir() and (directory / name).is_dir():  # a tokenizer's chat templates
                    for path in (stage / name).iterdir():
                        os.replace(path, directory / name / path.name)
                else:
                    os.replace(stage / name, directory / name)
        with contextlib.suppress(FileNotFoundError):
            for name in _files(read_json(stage / ".replaced"), "files"):
                if name.startswith("model-"):
                    (directory / name).unlink(missing_ok=True)
        shutil.rmtree(stage, ignore_errors=True)


def check_destination(directory: Path, must_be_empty: bool = False) -> dict[str, Any]:
    """Gives the config of the save that is there, if any."""
    if directory.exists() and any(directory.iterdir()) and must_be_empty:
        raise FileExistsError(f"{directory} is not empty, and this format cannot be replaced in one step")
    if not (directory / CONFIG).exists():
        return {}
    if not _own(config := read_json(directory / CONFIG)):
        raise FileExistsError(
            f"{directory / CONFIG} is not from qcompile.save, and would be lost. Choose another directory"
        )
    check_version(_own(config))
    return config


def _settle(directory: Path) -> dict[str, Any]:
    """Finishes the last save, and clears away those that never took effect. Gives the last one's record."""
    finish(directory, config := check_destination(directory))
    for stage in directory.glob(STAGE + "[0-9a-f]" * 8):
        for path in directory.glob(f"model-{stage.name.removeprefix(STAGE)}[-.]*"):
            path.unlink()
        shutil.rmtree(stage)
    return _own(config)


def replace_save(directory: Path, write: Callable[[Path, str], dict[str, Any]]) -> None:
    """`write(stage, stem)` fills the stage and gives the config. The weights' files start with `stem`."""
    directory.mkdir(parents=True, exist_ok=True)
    earlier, token = _files(_settle(directory), "files"), secrets.token_hex(4)
    stage, stem = directory / f"{STAGE}{token}", f"model-{token}"
    stage.mkdir()
    try:
        config = write(stage, stem)
        names = {path.name for path in stage.iterdir()}
        for name in sorted(names - earlier):
            if os.path.lexists(directory / name):
                if not filecmp.cmp(stage / name, directory / name, shallow=False):
                    raise FileExistsError(f"{directory / name} is not from qcompile.save, and would be lost")
                names.remove(name)
        kept = {name for name in earlier - names if not name.startswith("model-")}  # such as a tokenizer's
        config["quantization_config"] |= {"id": token, "files": sorted(names | kept)}
        (stage / ".replaced").write_text(json.dumps({"files": sorted(earlier - names)}))
        (stage / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        for path in stage.iterdir():
            _flush(path)
        for path in stage.glob(f"{stem}*"):
            os.replace(path, directory / path.name)
        _flush(directory)
        os.replace(stage / CONFIG, directory / CONFIG)
        _flush(directory)
    finally:
        _settle(directory)


@contextlib.contextmanager
def new_directory(directory: Path) -> Iterator[Path]:
    """For a format whose file names are fixed. The directory appears whole, or not at all."""
    directory = directory.resolve()
    check_destination(directory, must_be_empty=True)
    stage = directory.with_name(f"{STAGE}{secrets.token_hex(4)}-{directory.name}")
    stage.mkdir(parents=True)
    try:
        yield stage
        for path in (*stage.iterdir(), stage):
            _flush(path)
        os.replace(stage, directory)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
