from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")


def progress(items: Iterable[Item], what: str, unit: str, total: int | None = None) -> Iterable[Item]:
    """Shows a bar on a terminal, once the work has taken a second."""
    return tqdm(items, what, total, unit=unit, leave=False, disable=None, delay=1)
