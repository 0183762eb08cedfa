"""Keeps a failure to log from ending a run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from megarl.monitor.console import warn


class LogGuard:
    """Catches what writing a record raises, warns of it, and remembers what is missing."""

    def __init__(self) -> None:
        self._missing = defaultdict[str, set[int]](set)  # the steps of each kind of record

    @contextmanager
    def writing(self, what: str, step: int) -> Iterator[None]:
        """`what` names the record, as in `the samples`. Failures in a row get one warning."""
        try:
            yield
        except Exception as error:
            if not self._missing[what] & {step - 1, step}:
                warn(f"{what} of step {step} can't be written ({error}). Training goes on.")
            self._missing[what].add(step)

    def recovered(self, what: str) -> None:
        """Forgets the failures of a record that has been written after all."""
        self._missing.pop(what, None)

    def losses(self) -> str:
        """A sentence on what was never written, or nothing."""
        facts = [f"{what} of {_describe_steps(steps)}" for what, steps in self._missing.items()]
        return f"These were never written: {'; '.join(facts)}." if facts else ""


def _describe_steps(steps: set[int]) -> str:
    """A set of steps in words, as in `steps 1 to 3, 7`."""
    firsts = sorted(step for step in steps if step - 1 not in steps)
    lasts = sorted(step for step in steps if step + 1 not in steps)
    spans = [
        str(first) if first == last else f"{first} to {last}"
        for first, last in zip(firsts, lasts, strict=True)
    ]
    noun = "step" if len(steps) == 1 else "steps"
    return f"{noun} {', '.join(spans)}"
