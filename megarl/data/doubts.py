"""What a reader was unsure of in one file, counted by kind."""

from collections import Counter
from pathlib import Path

from megarl.errors import InputError


class Doubts:
    """The first message of each kind, and how many there were. Each becomes a note or a refusal."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.counts = Counter[str]()
        self._first: dict[str, str] = {}

    def add(self, kind: str, place: str, message: str) -> None:
        self.counts[kind] += 1
        self._first.setdefault(kind, f"{place}: {message}")

    def refusal(self, kind: str) -> InputError:
        return InputError(f"{self.path}, {self._note(kind)}")

    def notes(self) -> list[str]:
        """Each starts with its place in the file, such as "line 3"."""
        return [self._note(kind) for kind in self._first]

    def _note(self, kind: str) -> str:
        others = self.counts[kind] - 1
        if not others:
            return self._first[kind]
        return f"{self._first[kind]} The file has {others:,} more like it."
