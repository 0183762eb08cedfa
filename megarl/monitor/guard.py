"""Keeps a failure to log from ending a run."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby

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
        """What was held back has been written after all."""
        self._missing.pop(what, None)

    def losses(self) -> str:
        """A sentence on what was never written, or nothing."""
        facts = [f"{what} of {_spans(steps)}" for what, steps in self._missing.items()]
        return f"These were never written: {'; '.join(facts)}." if facts else ""


def _spans(steps: set[int]) -> str:
    """As in `steps 1 to 3, 7`."""
    spans = []
    for _, pairs in groupby(enumerate(sorted(steps)), lambda pair: pair[1] - pair[0]):
        run = [step for _, step in pairs]
        spans.append(str(run[0]) if len(run) == 1 else f"{run[0]} to {run[-1]}")
    return f"{'step' if len(steps) == 1 else 'steps'} {', '.join(spans)}"
