"""A checkpoint's actor as a Hugging Face folder, a few rows at a time."""

import json
import math
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from megarl.checkpoint.boxes import BOX_ELEMENTS
from megarl.checkpoint.folder import MODEL, Checkpoint, sync_folder, write_file
from megarl.checkpoint.tensors import Reader, as_bytes
from megarl.errors import RunError
from megarl.models.spec import read_json
from megarl.reshard.buckets import plan_buckets

SHARD_BYTES = 5 * 10**9
_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def export(
    checkpoint: Checkpoint, out: Path, dtype: str | None = None, shard_bytes: int = SHARD_BYTES
) -> tuple[str, int]:
    """`out` is absent or empty, and appears whole. Gives the dtype, and the weights' bytes."""
    try:
        reader = Reader(checkpoint.path)
        dtype = dtype or reader.roles["actor"].trained_in
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
            (draft := Path(scratch) / "model").mkdir()
            config = read_json(checkpoint.path / MODEL / "config.json") | {"dtype": dtype}
            if "torch_dtype" in config:  # what transformers 4 reads
                config["torch_dtype"] = dtype
            for path in filter(Path.is_file, (checkpoint.path / MODEL).iterdir()):
                write_file(draft / path.name, [path.read_bytes()])
            index = _write_weights(reader, draft, dtype, shard_bytes)
            for name, value in (("config.json", config), ("model.safetensors.index.json", index)):
                write_file(draft / name, [json.dumps(value, indent=2).encode(), b"\n"])
            sync_folder(draft)
            draft.rename(out)
        sync_folder(out.parent)
    except OSError as error:
        raise RunError(f"{checkpoint.path} could not be exported to {out}: {error}") from None
    return dtype, index["metadata"]["total_size"]


def _write_weights(reader: Reader, folder: Path, dtype: str, shard_bytes: int) -> dict[str, dict]:
    shapes, width = reader.roles["actor"].shapes, getattr(torch, dtype).itemsize
    sizes = {name: math.prod(shape) * width for name, shape in shapes.items()}
    shards = plan_buckets(sizes, shard_bytes)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_file(
            folder / file, _safetensors(reader, {name: sizes[name] for name in names}, dtype)
        )
        files |= dict.fromkeys(names, file)
    return {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}


def _safetensors(reader: Reader, sizes: dict[str, int], dtype: str) -> Iterator[bytes | memoryview]:
    """The library's own writer wants all of a file's tensors in memory."""
    shapes, at = reader.roles["actor"].shapes, 0
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    for name, size in sizes.items():
        span = [at, at := at + size]
        header[name] = {"dtype": _DTYPES[dtype], "shape": shapes[name], "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for name in sizes:
        height, *rest = shapes[name]
        most = max(BOX_ELEMENTS // math.prod(rest), 1)
        for top in range(0, height, most):
            rows = torch.empty(min(most, height - top), *rest, dtype=getattr(torch, dtype))
            reader.read("actor", "weight", name, (top, *[0] * len(rest)), rows)
            yield as_bytes(rows)
