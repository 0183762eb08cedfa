"""The images of kept samples. A file of samples holds each image once, at its first line."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from megarl.data.image import IMAGES, Image, read_image
from megarl.data.image_processor import Placed
from megarl.data.sample import Sample, spans_of

Record = dict[str, Any]
Place = Callable[[Image], Placed]  # in a sequence of its own


def image_fields(sample: Sample) -> Record:
    """For each image, its file and the ranges of prompt and response that it fills."""
    entries = []
    for image in sample.images:
        is_filled = np.bincount(image.places) > 0
        spans = spans_of(is_filled).tolist()
        entries.append({"id": image.digest, "spans": spans, "url": image.image.url})
    return {IMAGES: entries} if entries else {}


def without_repeats(records: Iterable[Record]) -> Iterator[Record]:
    seen: set[str] = set()
    for record in records:
        for entry in record.get(IMAGES, ()):
            if entry["id"] in seen:
                del entry["url"]
            seen.add(entry["id"])
        yield record


class ImageReader:
    """Gives the lines of one file their images, as this run's model sees them."""

    def __init__(self, place: Place | None) -> None:
        self._place = place
        self._seen: dict[str, Placed] = {}

    def images(self, record: Record) -> tuple[Placed, ...]:
        return tuple(self._image(entry, record) for entry in record.get(IMAGES, ()))

    def _image(self, entry: Record, record: Record) -> Placed:
        if entry["id"] not in self._seen:
            image = read_image(entry["url"])
            if self._place is None or not image.content:
                raise ValueError("an image needs a model that sees, and a data: URL")
            self._seen[entry["id"]] = self._place(image)
        alone = self._seen[entry["id"]]
        places = np.concatenate([np.arange(start, end) for start, end in entry["spans"]])
        placed = alone.shifted(int(places[0] - alone.places[0]))
        tokens = len(record["prompt_ids"]) + len(record["response_ids"]) - 1
        if not np.array_equal(placed.places, places) or not 0 <= places[0] <= places[-1] < tokens:
            raise ValueError("an image has other tokens with this model and data.image_kwargs")
        return placed
