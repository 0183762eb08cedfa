"""The records of a prompt file, in whichever format it has."""

import io
import itertools
import json
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from megarl.data.doubts import Doubts
from megarl.data.escapes import check_backslashes, check_unicode, refuse_common_backslashes
from megarl.data.fields import Keys, prompt_fields
from megarl.data.files import Records, json_objects, open_bytes
from megarl.data.tables import table_records
from megarl.errors import InputError

_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 1024


def read_records(path: Path, keys: Keys, notes: list[str] | None = None) -> Records:
    """A file's records. After the last, `notes` gets what was in doubt, each with its place."""
    doubts = Doubts(path)
    return _settled(_by_format(path, keys, doubts), doubts, notes)


def checked_records(name: str, records: Iterable[dict[str, Any]], notes: list[str]) -> Records:
    """Records from Python, with the checks that a JSON file's get."""
    doubts = Doubts(Path(name))
    placed = (
        (f"row {number}", record, json.dumps(record, default=str, skipkeys=True))
        for number, record in enumerate(records, 1)
    )
    return _settled(_checked(placed, doubts), doubts, notes)


def read_responses(path: Path, notes: list[str]) -> Records:
    """The records of `megarl score`. A response may hold half a character, as a cut one does."""
    doubts = Doubts(path)
    return _settled(_checked(json_objects(path), doubts, {"response"}), doubts, notes)


def _settled(records: Records, doubts: Doubts, notes: list[str] | None) -> Records:
    """Passes the records on, and then turns the doubts into a refusal or into notes."""
    rows = 0
    for record in records:
        rows += 1
        yield record
    refuse_common_backslashes(doubts, rows)
    if notes is not None:
        notes += doubts.notes()


def is_parquet(path: Path) -> bool:
    start, kind = _start_and_suffix(path)
    return start == b"PAR1" or kind == ".parquet"


def _start_and_suffix(path: Path) -> tuple[bytes, str]:
    with open_bytes(path) as raw:
        return raw.read(4), Path(path.name.lower().removesuffix(".gz")).suffix


def _by_format(path: Path, keys: Keys, doubts: Doubts) -> Records:
    if is_parquet(path):
        return _parquet(path)
    start, kind = _start_and_suffix(path)
    if start == b"PK\x03\x04":
        raise InputError(f"{path} is a workbook or a zip. Save it as CSV (UTF-8), or unpack it.")
    if kind in (".csv", ".tsv"):
        return table_records(path, keys, doubts)
    return _unwrapped(_checked(json_objects(path), doubts), keys)


def _checked(
    records: Iterable[tuple[str, dict[str, Any], str]],
    doubts: Doubts,
    any_unicode: Collection[str] = (),
) -> Records:
    """Checks the escapes of records, each of which comes with its place and its JSON text."""
    for place, record, text in records:
        if "\\" in text:
            check_backslashes(text, place, doubts)
        if "\\u" in text:
            fields = {name: value for name, value in record.items() if name not in any_unicode}
            check_unicode(text, fields, f"{doubts.path}, {place}")
        yield place, record


def _unwrapped(records: Records, keys: Keys) -> Records:
    """Takes the rows out of a lone {"data": [...]}."""
    first = list(itertools.islice(records, 2))
    if len(first) == 1:
        _, record = first[0]
        lists = [value for value in record.values() if _is_list_of_objects(value)]
        is_wrapper = len(lists) == 1 and not prompt_fields(record, keys)
        if is_wrapper and prompt_fields(lists[0][0], keys):
            return ((f"row {number}", row) for number, row in enumerate(lists[0], 1))
    return itertools.chain(first, records)


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(row, dict) for row in value)


def _batch_rows(file: Any) -> int:
    """How many rows of a parquet file to read at a time, by its largest rows."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = [group.total_byte_size // max(group.num_rows, 1) for group in groups]
    fitting = _BATCH_BYTES // (max(row_bytes, default=0) + 1)
    return min(max(fitting, 1), _BATCH_ROWS)


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    with open_bytes(path) as raw:
        try:
            is_gzipped = not isinstance(raw, io.BufferedReader)
            source = io.BytesIO(raw.read()) if is_gzipped else str(path)
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            batches = file.iter_batches(_batch_rows(file), use_threads=False)
            maps = "strict" if "map<" in str(file.schema_arrow) else None  # several times slower
            records = (r for batch in batches for r in batch.to_pylist(maps_as_pydicts=maps))
            for number, record in enumerate(records, 1):
                yield f"row {number}", record
        except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
            raise InputError(f"{path} can't be read as parquet: {error}") from None
