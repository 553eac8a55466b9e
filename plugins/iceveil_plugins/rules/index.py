"""Finds the patterns that match a table without trying them all."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from iceveil.api import Name, Pattern, fold_case, parse_name

V = TypeVar("V")


class PatternIndex(Generic[V]):
    """Files each pattern under its literal namespace levels, and the literal start of its last part."""

    def __init__(self, entries: Iterable[tuple[str, V]], *, any_case: bool) -> None:
        self._any_case = any_case
        self._filed: dict[tuple[Name, str], list[tuple[Pattern, V]]] = {}
        self._start_lengths: dict[Name, set[int]] = {}
        for text, value in entries:
            pattern, parts = Pattern(text), self._spelled(parse_name(text))
            levels = parts[:-1][: len(pattern.literal_prefix)]
            start = parts[-1].partition("*")[0]
            self._filed.setdefault((levels, start), []).append((pattern, value))
            self._start_lengths.setdefault(levels, set()).add(len(start))
        self._depth = max(map(len, self._start_lengths), default=0)

    def matching(self, name: Name) -> Iterator[V]:
        """The value of each pattern that matches, in no particular order."""
        parts = self._spelled(name)
        for depth in range(min(len(parts), self._depth + 1)):
            levels = parts[:depth]
            for length in self._start_lengths.get(levels, ()):
                if length <= len(parts[-1]):
                    for pattern, value in self._filed.get((levels, parts[-1][:length]), ()):
                        if pattern.matches(name, any_case=self._any_case):
                            yield value

    def _spelled(self, name: Name) -> Name:
        return tuple(map(fold_case, name)) if self._any_case else name
