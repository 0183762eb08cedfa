"""What the prepare_* tools share: reading a publisher's files, and writing a prompt file."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from megarl.data.fields import Keys, parse
from megarl.data.formats import read_records
from megarl.data.row import Row
from megarl.data.values import Malformed
from megarl.errors import InputError
from megarl.monitor.console import say

BOX_IT = "Let's think step by step and output the final answer within \\boxed{}."
Record = dict[str, Any]
# From a row, and the record behind it, to a prompt file's row, or to why it is left out.
Convert = Callable[[Row, Record], Record | str]


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sources", type=Path, nargs="+", help="files, or folders of .json files")
    parser.add_argument("--out", type=Path, required=True, help="the JSONL file to write")
    return parser


def prepare(targets: dict[Path, list[Path]], convert: Convert) -> None:
    """Writes each target from its sources, whole or not at all. Bad input exits with 2."""
    try:
        read = {path.resolve() for sources in targets.values() for path in sources}
        if any(target.resolve() in read for target in targets):
            raise InputError("that would overwrite a source. Name another place.")
        for target, sources in targets.items():
            _write(target, sources, convert)
    except (InputError, OSError) as error:
        say(f"error: {error}", sys.stderr)
        sys.exit(2)


def _write(target: Path, sources: list[Path], convert: Convert) -> None:
    written = 0
    left_out: Counter[str] = Counter()  # by reason
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.draft")
    try:
        with draft.open("w") as file:
            for row, record in _rows(sources):
                result = convert(row, record)
                if isinstance(result, str):
                    left_out[result] += 1
                else:
                    file.write(json.dumps(result) + "\n")
                    written += 1
        reasons = "".join(f"; {count} left out with {why}" for why, count in left_out.items())
        if not written:
            raise InputError(f"no prompts came of {sources[0]}{reasons}. Is it this tool's data?")
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    say(f"{target}: {written} prompts{reasons}")


def _rows(sources: list[Path]) -> Iterator[tuple[Row, Record]]:
    for source in sources:
        paths = sorted(source.rglob("*.json")) if source.is_dir() else [source]
        for path in paths:
            for place, record in read_records(path, Keys()):
                try:
                    row = parse(record, Keys(), f"{path}, {place}")
                except Malformed as error:
                    raise InputError(f"{path}, {place}{error}") from None
                if not isinstance(row.prompt, str):
                    raise InputError(f"{row.where} is a chat already. Train on it as it is.")
                yield row, record
