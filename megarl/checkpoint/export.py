"""Writing a checkpoint's actor as a Hugging Face folder, a few rows at a time."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from megarl.checkpoint.adapters import base_model, merged_actor, read_factor, saved_adapters
from megarl.checkpoint.boxes import BOX_ELEMENTS
from megarl.checkpoint.carried import CARRIED, Carried
from megarl.checkpoint.disk import sync_folder, write_file
from megarl.checkpoint.folder import MODEL, Checkpoint
from megarl.checkpoint.safetensors_header import safetensors_header
from megarl.checkpoint.tensors import Reader, as_bytes
from megarl.errors import InputError, RunError
from megarl.models import peft_folder
from megarl.models.entry import Shape
from megarl.models.families import family_named
from megarl.models.spec import read_json, read_spec
from megarl.models.stored import tensors_in
from megarl.models.table import float32_names
from megarl.models.transposed_stacks import stacks_of
from megarl.reshard.buckets import plan_buckets

SHARD_BYTES = 5 * 10**9
_COPY_BYTES = 2**24
_SAFETENSORS_DTYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


class _Source(NamedTuple):
    """The tensors to export."""

    shapes: dict[str, Shape]
    rows: Callable[[str, int, int], torch.Tensor]  # takes a name, the first row and their count


def export(
    checkpoint: Checkpoint,
    out: Path,
    dtype: str | None = None,
    base: str | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> tuple[str, int]:
    """Writes the actor to `out`, and returns the dtype and the size of the weights in bytes.

    `out` must be absent or empty. It appears whole, or not at all. `base` is where the model under
    any adapters now is.
    """
    if base is not None:
        _check_has_adapters(checkpoint, "--base")
    with _drafting(checkpoint, out) as draft:
        reader = Reader(checkpoint.path)
        dtype = dtype or reader.roles["actor"].trained_in
        _copy_model_files(checkpoint.path / MODEL, draft, dtype)
        source = _Source(reader.roles["actor"].shapes, partial(_saved_rows, reader))
        if saved_adapters(checkpoint):
            merged, carried = merged_actor(checkpoint, reader, dtype, base)
            source = _Source(merged.shapes, merged.rows)
            if carried:
                write_file(draft / CARRIED, Carried(carried).blocks(lambda: None))
        return dtype, _write_weights(source, draft, dtype, shard_bytes)


def export_adapters(
    checkpoint: Checkpoint, out: Path, dtype: str | None = None, base: str | None = None
) -> tuple[str, int]:
    """`export` for the actor's adapters alone, as a PEFT folder. By default they are float32."""
    _check_has_adapters(checkpoint, "--adapter")
    adapters = saved_adapters(checkpoint)
    dtype = dtype or "float32"
    spec = read_spec(checkpoint.path / MODEL, max_tokens=1)
    path, revision = base_model(checkpoint, base)
    config = peft_folder.peft_config(spec, adapters)
    config |= {"base_model_name_or_path": path, "revision": revision}
    with _drafting(checkpoint, out) as draft:
        reader = Reader(checkpoint.path)
        tensors = peft_folder.peft_tensors(
            spec, adapters, lambda name: read_factor(reader, name).to(getattr(torch, dtype))
        )
        content = safetensors.torch.save(tensors, {"format": "pt"})
        write_file(draft / peft_folder.WEIGHTS, [content])
        _write_json(draft / peft_folder.CONFIG, config)
        return dtype, len(content)


def _check_has_adapters(checkpoint: Checkpoint, option: str) -> None:
    if not saved_adapters(checkpoint):
        raise InputError(
            f"{checkpoint.path} has no adapters: the whole model trained. Leave out {option}."
        )


@contextmanager
def _drafting(checkpoint: Checkpoint, out: Path) -> Iterator[Path]:
    """Yields an empty folder, which then becomes `out`."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
            draft = Path(scratch) / "model"
            draft.mkdir()
            yield draft
            sync_folder(draft)
            draft.rename(out)
        sync_folder(out.parent)
    except OSError as error:
        raise RunError(f"{checkpoint.path} could not be exported to {out}: {error}") from None


def _saved_rows(reader: Reader, name: str, first: int, count: int) -> torch.Tensor:
    _, *row_shape = reader.roles["actor"].shapes[name]
    rows = torch.empty(count, *row_shape)
    reader.read("actor", "weight", name, [first] + [0] * len(row_shape), rows)
    return rows


def _copy_model_files(source: Path, folder: Path, dtype: str) -> None:
    """Copies the tokenizer, any carried tensors and the config, with the exported dtype."""
    config = read_json(source / "config.json")
    config.pop("auto_map", None)  # it names Python files, which an export lacks
    for section in filter(None, [config, config.get("text_config")]):
        section["dtype"] = dtype
        section.pop("quantization_config", None)  # the weights were widened as they loaded
        if "torch_dtype" in section:  # what transformers 4 reads
            section["torch_dtype"] = dtype
    for path in source.iterdir():
        if path.is_file():
            with path.open("rb") as file:
                write_file(folder / path.name, iter(partial(file.read, _COPY_BYTES), b""))
    _write_json(folder / "config.json", config)


def _write_weights(source: _Source, folder: Path, dtype: str, shard_bytes: int) -> int:
    """Writes the safetensors files and their index. Returns the size of the weights in bytes."""
    spec = read_spec(folder, max_tokens=1)
    family = family_named(spec.family)
    if family.transposed_stacks or family.exports_stacks:
        source = _with_transposed_stacks(source, alternating=family.transposed_stacks)
    shapes = source.shapes
    in_float32 = float32_names(spec)
    in_files = {name: family.file_names(name)[0] for name in shapes}
    dtypes = {name: "float32" if name in in_float32 else dtype for name in shapes}
    sizes = {
        name: math.prod(shape) * getattr(torch, dtypes[name]).itemsize
        for name, shape in shapes.items()
    }
    shards = plan_buckets(sizes, shard_bytes)

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        shard = {name: in_files[name] for name in names}
        write_file(folder / file_name, _safetensors_blocks(source, shard, dtypes))
        weight_map |= dict.fromkeys(shard.values(), file_name)

    total_size = sum(sizes.values())
    if (folder / CARRIED).exists():
        weight_map |= dict.fromkeys(tensors_in(folder / CARRIED), CARRIED)
        total_size += (folder / CARRIED).stat().st_size
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    _write_json(folder / "model.safetensors.index.json", index)
    return total_size


def _with_transposed_stacks(source: _Source, alternating: bool) -> _Source:
    """The same tensors, with the experts' matrices stacked as in gpt-oss's or Qwen3-VL's files."""
    stacks = stacks_of(source.shapes)
    shapes = dict(source.shapes)
    for name, experts in stacks.items():
        outputs, inputs = shapes[experts[0][0]]
        shapes[name] = (len(experts), inputs, outputs * len(experts[0]))
        for matrix in chain.from_iterable(experts):
            del shapes[matrix]

    def one_expert(names: list[str]) -> torch.Tensor:
        matrices = [source.rows(name, 0, source.shapes[name][0]).T for name in names]
        return torch.stack(matrices, dim=2 if alternating else 1).flatten(1)

    def rows(name: str, first: int, count: int) -> torch.Tensor:
        if name not in stacks:
            return source.rows(name, first, count)
        return torch.stack([one_expert(names) for names in stacks[name][first : first + count]])

    return _Source(shapes, rows)


def _write_json(path: Path, value: object) -> None:
    write_file(path, [json.dumps(value, indent=2).encode(), b"\n"])


def _safetensors_blocks(
    source: _Source, in_files: dict[str, str], dtypes: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """The content of a safetensors file with the tensors that `in_files` names, by rows."""
    shapes = source.shapes
    yield safetensors_header(
        {in_files[name]: shapes[name] for name in in_files},
        {in_files[name]: _SAFETENSORS_DTYPES[dtypes[name]] for name in in_files},
    )
    for name in in_files:
        height, *row_shape = shapes[name]
        rows_per_block = max(BOX_ELEMENTS // math.prod(row_shape), 1)
        for first_row in range(0, height, rows_per_block):
            row_count = min(rows_per_block, height - first_row)
            rows = source.rows(name, first_row, row_count)
            yield as_bytes(rows.to(getattr(torch, dtypes[name])).contiguous())
