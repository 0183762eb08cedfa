"""The lines of timeline.jsonl. Only some have detail, so that a long run's file stays small."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from megarl.config.schema import Config
from megarl.data.sample import Ids, Sample, Summary

DETAILED_STEPS, DETAIL_SECONDS = 64, 3600  # the first so many steps of each hour
TEXTS_EVERY, TEXT_CHARACTERS = 8, 600
PERCENTILES = (0, 10, 50, 90, 100)


def digest(config: Config) -> str:
    """Of the settings that bear on a step's time. A resume may bring others."""
    values = config.model_dump(mode="json", exclude={"run"}, exclude_defaults=True)
    text = json.dumps([values, config.run.save_every, config.run.save_minutes], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


class Journal:
    def __init__(self, config: Config, ranks: int, steps: int) -> None:
        # In the first line of each process.
        self._launch = {"launch": {"ranks": ranks, "steps": steps, "settings": digest(config)}}
        self._steps, self._hour, self._written = steps, 0.0, 0
        self._texts: list[dict[str, Any]] = []

    def choose_texts(self, step: int, held: Sequence[Sample], decode: Callable[[Ids], str]) -> None:
        """The best and the worst response."""
        due = self._written < DETAILED_STEPS and self._written % TEXTS_EVERY == 0
        ranked = sorted(held, key=lambda s: -s.reward) if due or step == self._steps else []
        self._texts = [
            {
                "prompt": _shorten(decode(s.prompt_ids)),
                "response": _shorten(decode(s.response_ids)),
                "reward": s.reward,
                "finish": s.finish,
            }
            for s in ranked[:1] + ranked[1:][-1:]
        ]

    def line(
        self, batch: Sequence[Summary], staleness: Sequence[int], picture: dict[str, Any]
    ) -> dict[str, Any]:
        if (now := time.time()) >= self._hour + DETAIL_SECONDS:
            self._hour, self._written = now, 0
        lengths = np.percentile([s.response_tokens for s in batch], PERCENTILES, method="nearest")
        line = {"ended": round(now, 2), **self._launch, "lengths": lengths.tolist()}
        line |= {"staleness": np.bincount(staleness).tolist()} if staleness else {}
        line |= picture if self._written < DETAILED_STEPS else {}
        line |= {"texts": self._texts} if self._texts else {}
        self._launch, self._written = {}, self._written + 1
        return line


def _shorten(text: str) -> str:
    """The answer is usually at the end."""
    half, cut = TEXT_CHARACTERS // 2, len(text) - TEXT_CHARACTERS
    return f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}" if cut > 40 else text
