"""The lines of timeline.jsonl. Only some have detail, so that a long run's file stays small."""

import hashlib
import io
import json
import re
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from megarl.config.schema import Config
from megarl.data.image import Image
from megarl.data.sample import Sample
from megarl.data.summaries import Summaries
from megarl.data.tokenizer import Tokenizer
from megarl.monitor.conversations import passages

DETAIL_SECONDS = 3600
DETAILED_STEPS = 64  # the first so many steps of each such period have detail
TEXTS_EVERY = 8  # one in so many detailed steps has texts
TEXT_CHARACTERS = 600
PASSAGE_CHARACTERS = 4000  # of an episode's prompt, turn or reply
_MIN_CUT_CHARACTERS = 40  # the note on a cut is about as long
SHOWN_IMAGES = 4  # of one sample
THUMBNAIL_PIXELS = 256
_IMAGE_TOKENS = re.compile(r"(<image>|<\|image_pad\|>)\1+")
PERCENTILES = (0, 10, 50, 90, 100)


def digest(config: Config) -> str:
    """A digest of the settings that bear on a step's time. A resume may bring others."""
    values = config.model_dump(mode="json", exclude={"run"}, exclude_defaults=True)
    text = json.dumps([values, config.run.save_every, config.run.save_minutes], sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


class Journal:
    """Makes each step's line of timeline.jsonl."""

    def __init__(self, config: Config, ranks: int, steps: int) -> None:
        # In the first line of each process.
        self._launch = {"launch": {"ranks": ranks, "steps": steps, "settings": digest(config)}}
        self._last_step = steps
        self._period_start = 0.0
        self._lines_in_period = 0
        self._texts: list[dict[str, Any]] = []

    def choose_texts(self, step: int, held: Sequence[Sample], tokenizer: Tokenizer) -> None:
        """Keeps the best and the worst response for the next line, if that is to have texts."""
        self._texts = []
        is_due = self._has_detail() and self._lines_in_period % TEXTS_EVERY == 0
        if not (is_due or step == self._last_step):
            return
        scored = [sample for sample in held if not sample.left_out]
        samples = sorted(scored, key=lambda sample: -sample.reward)
        del samples[1:-1]
        self._texts = [_text(sample, tokenizer) for sample in samples]

    def line(
        self, batch: Summaries, staleness: ArrayLike, detail: dict[str, Any]
    ) -> dict[str, Any]:
        """The line of the step that has just ended. `detail` comes from `Timeline.end`."""
        now = time.time()
        if now >= self._period_start + DETAIL_SECONDS:
            self._period_start = now
            self._lines_in_period = 0

        lengths = batch.column("response_tokens")
        percentiles = np.percentile(lengths, PERCENTILES, method="nearest")
        line = {"ended": round(now, 2), **self._launch, "lengths": percentiles.tolist()}
        if np.size(staleness):
            line["staleness"] = np.bincount(staleness).tolist()
        if self._has_detail():
            line |= detail
        if self._texts:
            line["texts"] = self._texts

        self._launch = {}
        self._lines_in_period += 1
        return line

    def _has_detail(self) -> bool:
        return self._lines_in_period < DETAILED_STEPS


def _text(sample: Sample, tokenizer: Tokenizer) -> dict[str, Any]:
    text: dict[str, Any] = {
        "prompt": _shorten(tokenizer.decode(sample.prompt_ids)),
        "response": _shorten(tokenizer.decode(sample.response_ids)),
        "reward": sample.reward,
        "finish": sample.finish,
    }
    if sample.images:
        text["images"] = [_thumbnail(image.image) for image in sample.images[:SHOWN_IMAGES]]
    if sample.course:
        text["passages"] = [
            (passage.kind, _shorten(_without_runs(passage.text), PASSAGE_CHARACTERS))
            for passage in passages(sample, tokenizer.decode_prompt)
        ]
    return text


def _thumbnail(image: Image) -> str:
    """A small JPEG of it, as a data: URL."""
    picture = image.open()
    picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    file = io.BytesIO()
    picture.save(file, "JPEG")
    return Image(file.getvalue()).url


def _without_runs(text: str) -> str:
    """An image is hundreds of one token, which would crowd the words out."""
    return _IMAGE_TOKENS.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", text)


def _shorten(text: str, characters: int = TEXT_CHARACTERS) -> str:
    """Cuts the middle out of a long text, since the answer is usually at the end."""
    cut = len(text) - characters
    if cut <= _MIN_CUT_CHARACTERS:
        return text
    half = characters // 2
    return f"{text[:half]}\n[{cut:,} characters left out]\n{text[-half:]}"
