"""The options, which are the same everywhere: parsed once into a frozen record."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from qcompile.formats.format import PER_ROW, PER_ROW_SCHEMES, SCHEMES, check_group_size

DEFAULT_SCHEME = "int4"
EXPORTED, EXPORTED_SCHEMES = "compressed-tensors", ("int4", "int8", "w8a8", "w8a8-global", "fp8")


def suggestion(word: object, choices: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(word), choices, n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _check_choice(kind: str, word: object, choices: Collection[str]) -> None:
    if not isinstance(word, str) or word not in choices:
        raise ValueError(f"unknown {kind} {word!r}.{suggestion(word, choices)} Choose from: {', '.join(choices)}")


def _with_ancestors(name: str) -> list[str]:
    steps = name.split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps) + 1)]


def matches(pattern: str, names: Iterable[str]) -> bool:
    """Whether a glob pattern names one of these parameters, or a module that holds it."""
    return any(fnmatchcase(part, pattern) for name in names for part in _with_ancestors(name))


@dataclass(frozen=True)
class Request:
    """What the user asked of a weight. `None` leaves the matter to the defaults."""

    scheme: str | None = None
    group_size: int | None = None

    def __post_init__(self) -> None:
        if self.scheme is not None:
            _check_choice("scheme", self.scheme, SCHEMES)
        if self.group_size is not None:
            check_group_size(self.group_size)
        if self.scheme in PER_ROW_SCHEMES and self.group_size not in (None, PER_ROW):
            raise ValueError(f"{self.scheme} has one scale to a row, so it takes no group_size; got {self.group_size}")


@dataclass(frozen=True)
class Options(Request):
    exclude: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Request], ...] = ()
    cudagraphs: bool | None = None  # None: for decode steps alone
    saved_as: str | None = None  # a foreign format that must be able to express the codes
    passes: tuple[Callable[..., None], ...] = ()

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        for key in given:
            if key in ("calibration", "bits"):
                raise ValueError(f"{key} needs the whole model: pass it to qcompile.quantize, and compile afterwards")
            _check_choice("option", key, [field.name for field in fields(Options)])
        if not isinstance(given.get("cudagraphs"), bool | None):
            raise ValueError(f"cudagraphs must be True or False; got {given['cudagraphs']!r}")
        parsed = {
            "exclude": _sequence("exclude", given.get("exclude"), str, "glob patterns"),
            "passes": _sequence("passes", given.get("passes"), Callable, "functions"),
            "overrides": _overrides(given.get("overrides")),
        }
        options = Options(**{**given, **parsed})
        if options.saved_as is not None:
            _check_choice("saved_as", options.saved_as, [EXPORTED])
            for scheme in (request.scheme for request in (options, *dict(options.overrides).values())):
                _check_choice(f"scheme for {EXPORTED}", scheme or DEFAULT_SCHEME, EXPORTED_SCHEMES)
        return options

    @property
    def patterns(self) -> tuple[str, ...]:
        return (*self.exclude, *(pattern for pattern, _ in self.overrides))

    def exclusion(self, names: Collection[str]) -> str | None:
        return next((pattern for pattern in self.exclude if matches(pattern, names)), None)

    def override(self, names: Collection[str]) -> Request | None:
        return next((request for pattern, request in self.overrides if matches(pattern, names)), None)

    def check_patterns(self, names: Collection[str]) -> None:
        """Refuses a pattern that matches none of a model's parameters."""
        for pattern in self.patterns:
            if not matches(pattern, names):
                wider = [glob for glob in (f"*.{pattern}", f"*{pattern}*") if matches(glob, names)]
                modules = sorted({part for name in names for part in _with_ancestors(name)})
                tails = sorted({f"*.{module.rpartition('.')[2]}" for module in modules if "." in module})
                hint = f" Did you mean {wider[0]!r}?" if wider else suggestion(pattern, modules + tails)
                raise ValueError(f"the pattern {pattern!r} matches no module that has weights.{hint}")


def _sequence(key: str, value: object, kind: Any, noun: str) -> tuple[Any, ...]:
    items = () if value is None else (value,) if isinstance(value, kind) else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(item, kind) for item in items):
        raise ValueError(f"{key} must be a list of {noun}; got {value!r}")
    return tuple(items)


def _overrides(value: object) -> tuple[tuple[str, Request], ...]:
    value = {} if value is None else value
    if not isinstance(value, Mapping) or not all(
        isinstance(pattern, str) and isinstance(asked, Mapping) for pattern, asked in value.items()
    ):
        raise ValueError(
            f"overrides must map patterns to options, as in {{'*.fc': {{'scheme': 'int8'}}}}; got {value!r}"
        )
    for asked in value.values():
        for key in asked:
            _check_choice("override option", key, [field.name for field in fields(Request)])
    return tuple((pattern, Request(**asked)) for pattern, asked in value.items())
