"""Wording that findings share: keys that can be pasted, and lists that fit a diagnostic."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from bayesfed.data.tables.options import pasted, split

Item = TypeVar("Item")

_ROOM = 800
"""Characters of items in one diagnostic. Its advice may hold them twice, and has 2,000."""


def pasteable(key: str, given: str, items: Iterable[str]) -> str:
    """As `pasted`, within the room of a diagnostic."""
    both = [*split(given), *items]
    if key == "data.missing":  # Marks for all columns come first.
        both.sort(key=lambda item: "=" in item)
    word = pasted(key, "", both)
    return word if len(word) <= _ROOM + 100 else key  # Half a list would be worse than none.


def in_parts(items: Sequence[Item], text: Callable[[Item], str] = str) -> Iterator[list[Item]]:
    """The items in as few runs as will each fit one diagnostic."""
    part: list[Item] = []
    size = 0
    for item in items:
        length = len(text(item)) + len("'', ")
        if part and size + length > _ROOM:
            yield part
            part, size = [], 0
        part.append(item)
        size += length
    if part:
        yield part
