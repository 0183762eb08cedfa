"""Reading prompt files: JSONL, gzipped or not, and verl's parquet."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.errors import InputError

Messages = list[dict[str, Any]]
DEFAULT_SOURCE = "default"
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    where: str  # file and line, for messages


def read_rows(path: Path) -> list[Row]:
    records = _parquet(path) if path.suffix.lower() == ".parquet" else read_jsonl(path)
    rows = [parse_row(record, where) for where, record in records]
    if not rows:
        raise InputError(f"{path} has no rows. Add prompts, or name another file.")
    return rows


def read_jsonl(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line's object, with where it stands. Blank lines are passed over."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            encoding = "utf-16" if raw.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            raw.seek(0)
            for number, line in enumerate(io.TextIOWrapper(raw, encoding), 1):  # type: ignore[arg-type]
                if line.strip():
                    where = f"{path}, line {number}"
                    yield where, _object(line, where)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 JSONL.") from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path} can't be read: {reason}. Check the path.") from None


def _object(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise InputError(f"{where} is not JSON ({reason}). Write one object a line.") from None
    if not isinstance(record, dict):
        raise InputError(f"{where} is not a JSON object. Write one object a line.")
    return record


def _parquet(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow.parquet

    try:
        records = pyarrow.parquet.ParquetFile(path).read().to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} can't be read as parquet: {error}") from None
    for number, record in enumerate(records, 1):
        yield f"{path}, row {number}", record


def parse_row(record: dict[str, Any], where: str) -> Row:
    prompt = record.get("prompt", "")
    if "prompt" not in record:
        raise InputError(
            f'{where} has no "prompt" (it has {", ".join(record) or "nothing"}). '
            'A row looks like {"prompt": "...", "answer": "..."}.'
        )
    if not (prompt.strip() if isinstance(prompt, str) else _is_chat(prompt)):
        raise InputError(f'{where}: "prompt" must be text, or a list of {{"role", "content"}}.')
    for role in () if isinstance(prompt, str) else (message["role"] for message in prompt):
        if role not in _ROLES:  # some templates would drop the message without a word
            raise InputError(f"{where}: the role {role!r} must be one of {', '.join(_ROLES)}.")
    for name, kind in (("reward_model", dict), ("extra_info", dict), ("data_source", str)):
        if not isinstance(record.get(name), kind | None):
            raise InputError(f'{where}: "{name}" must be {"text" if kind is str else "an object"}.')
    truth = (record.get("reward_model") or {}).get("ground_truth", record.get("answer"))
    source = record.get("data_source")
    source = DEFAULT_SOURCE if source is None else source
    return Row(prompt, source, truth, record.get("extra_info") or {}, where)


def _is_chat(prompt: Any) -> bool:
    return (
        isinstance(prompt, list)
        and bool(prompt)
        and all(
            isinstance(m, dict) and all(isinstance(m.get(k), str) for k in ("role", "content"))
            for m in prompt
        )
    )
