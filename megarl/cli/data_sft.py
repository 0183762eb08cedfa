"""`megarl data --sft`: the sequences that a supervised run makes of a file."""

import itertools
import json
import math
from typing import Any

import numpy as np

from megarl.config.data import Data
from megarl.data.demonstrations import Demonstrator
from megarl.data.image_checks import absent_images
from megarl.data.row import Row
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.inputs import open_files, unseen_fields
from megarl.locations import model_folder
from megarl.monitor.console import say, warn
from megarl.supervised import examine

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_MEASURED_ROWS = 5_000
_SHOWN_CHARACTERS = 1000  # of each piece


def show_demonstrations(
    names: list[str], settings: Data, model: str | None, as_json: bool, every_row: bool
) -> None:
    """Checks every row, and prints the lengths and the first row's trained pieces."""
    if not model:
        raise InputError("--sft needs --model, whose chat template decides what is trained.")
    tokenizer = Tokenizer(model_folder(model))
    demonstrator = Demonstrator(tokenizer, settings)
    files = open_files(names, settings, supervised=True)
    notes = unseen_fields(files) + absent_images(files, settings)
    for rows in files:
        _, file_notes = examine(rows, demonstrator, tokenizer.size)
        notes += file_notes

    count = sum(map(len, files))
    stride = math.ceil(count / _MEASURED_ROWS)
    measured = [rows[index] for rows in files for index in range(0, len(rows), stride)]
    lengths = []
    trained = []
    for row in measured:
        for sample in demonstrator.samples(row):
            lengths.append(len(sample.prompt_ids) + len(sample.response_ids))
            trained.append(len(sample.logprobs))
    report: dict[str, Any] = {
        "rows": count,
        "measured": len(measured),
        "sequences": len(lengths),
        "tokens": _spread(lengths),
        "trained": _spread(trained),
        "first": _sequences(files[0][0], demonstrator),
        "notes": notes,
    }

    shown = (_sequences(row, demonstrator) for row in itertools.chain(*files))
    if as_json:
        if every_row:
            report["chats"] = list(shown)
        say(json.dumps(report))
        return
    _print(report, files[0][0].where)
    if every_row:
        for sequences in shown:
            say(json.dumps(sequences, ensure_ascii=False))


def _spread(values: list[int]) -> dict[str, int]:
    found = np.percentile(values, list(_PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(_PERCENTILES, map(int, found), strict=True))


def _sequences(row: Row, demonstrator: Demonstrator) -> list[list[dict[str, Any]]]:
    sequences = []
    for line in demonstrator.lines(row):
        pieces = [(line.prompt.text, False), *line.pieces]
        sequences.append([{"text": text, "trained": trained} for text, trained in pieces])
    return sequences


def _print(report: dict[str, Any], where: str) -> None:
    say(f"{'rows':<12}{report['rows']:,}")
    say(f"{'sequences':<12}{report['sequences']:,}, of {report['measured']:,} evenly spaced rows")
    for name in ("tokens", "trained"):
        say(f"{name:<12}" + "  ".join(f"{key} {value:,}" for key, value in report[name].items()))
    for number, pieces in enumerate(report["first"], 1):
        say(f"\n{where}, sequence {number}:")
        for piece in pieces:
            label = "trained" if piece["trained"] else "read"
            rest = "..." if len(piece["text"]) > _SHOWN_CHARACTERS else ""
            say(f"{label:<12}{piece['text'][:_SHOWN_CHARACTERS]!r}{rest}")
    for note in report["notes"]:
        warn(note)
