"""The records of a prompt file, in whichever format it has."""

import csv
import io
import itertools
from pathlib import Path
from typing import Any

from megarl.data.fields import Keys, no_prompt, prompt_fields
from megarl.data.files import MAX_ROW_BYTES, Records, json_records, open_bytes, open_text
from megarl.errors import InputError

_TITLE_LINES = 10  # how far down a table's header may stand
_BATCH_BYTES = 4 << 20


def read_records(path: Path, keys: Keys) -> Records:
    with open_bytes(path) as raw:
        start = raw.read(4)
    kind = Path(path.name.lower().removesuffix(".gz")).suffix
    if start == b"PAR1" or kind == ".parquet":
        return _parquet(path)
    if start == b"PK\x03\x04":
        raise InputError(f"{path} is a workbook or a zip. Save it as CSV (UTF-8), or unpack it.")
    return _table(path, keys) if kind in (".csv", ".tsv") else _json(path, keys)


def _json(path: Path, keys: Keys) -> Records:
    """Also takes the rows out of a lone {"data": [...]}."""
    records = json_records(path)
    first = list(itertools.islice(records, 2))
    if len(first) == 1 and not prompt_fields(first[0][1], keys):
        lists = [v for v in first[0][1].values() if v and isinstance(v, list)]
        lists = [rows for rows in lists if all(isinstance(row, dict) for row in rows)]
        if len(lists) == 1 and prompt_fields(lists[0][0], keys):
            return ((f"row {number}", row) for number, row in enumerate(lists[0], 1))
    return itertools.chain(first, records)


def _table(path: Path, keys: Keys) -> Records:
    """Every cell stays text, so `025` and `1,000` reach the reward as they were written."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path) as file:
        head = list(itertools.islice(file, _TITLE_LINES))
        if not "".join(head).strip():
            return
        above, dialect = _find_header(path, head, keys)
        reader = csv.reader(itertools.chain(head[above:], file), strict=True, **dialect)
        line = above + 1
        try:
            header = next(reader)
            while not header[-1].strip():
                header.pop()
            if twice := {name for name in header if name.strip() and header.count(name) > 1}:
                raise InputError(f'{path} has two columns "{min(twice)}". Rename one.')
            line = above + reader.line_num + 1
            for cells in reader:
                if "".join(cells).strip() and cells[: len(header)] != header:
                    # A lone cell is a footer, or text with a line break and no quotes.
                    if "".join(cells[len(header) :]).strip() or len(cells) == 1 < len(header):
                        raise InputError(
                            f"{path}, line {line} has {len(cells)} cell(s) under {len(header)} "
                            f"headings. Put double quotes around text with {dialect['delimiter']!r}"
                            " or a line break, and remove lines that are not rows."
                        )
                    pairs = itertools.zip_longest(header, cells[: len(header)])
                    yield f"line {line}", {name: cell or None for name, cell in pairs}
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"{path}, line {line} is not CSV ({error}). "
                'Put a cell with quotes in double quotes, and write each of its own as "".'
            ) from None


def _find_header(path: Path, head: list[str], keys: Keys) -> tuple[int, dict[str, Any]]:
    """The line and the separator that give a prompt column, and the most columns with it."""
    found, marks = [], "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
    for (above, line), mark in itertools.product(enumerate(head), marks):
        dialect = {"delimiter": mark, "skipinitialspace": f"{mark} " in line}
        names = next(csv.reader([line], **dialect))  # type: ignore[arg-type]
        if prompt_fields(names, keys):
            found.append(((above, -len(names)), dialect))
    if not found:
        raise InputError(f"{path}, line 1{no_prompt([head[0].strip()[:200]], keys)}")
    (above, _), dialect = min(found, key=lambda pair: pair[0])
    return above, dialect


def _parquet(path: Path) -> Records:
    import pyarrow.parquet

    with open_bytes(path) as raw:
        try:
            source = str(path) if isinstance(raw, io.BufferedReader) else io.BytesIO(raw.read())
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            widest = max((g.total_byte_size // max(g.num_rows, 1) for g in groups), default=0)
            rows = max(1, min(1024, _BATCH_BYTES // (widest + 1)))
            batches = file.iter_batches(rows, use_threads=False)
            maps = "strict" if "map<" in str(file.schema_arrow) else None  # several times slower
            records = (r for batch in batches for r in batch.to_pylist(maps_as_pydicts=maps))
            for number, record in enumerate(records, 1):
                yield f"row {number}", record
        except (OSError, ValueError, KeyError, pyarrow.ArrowException) as error:
            raise InputError(f"{path} can't be read as parquet: {error}") from None
