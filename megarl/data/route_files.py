"""The routes of kept samples, in safetensors files beside a step's `step_N.jsonl`.

A tensor is named by its sample's line, counted from 0. A small step has one file,
`step_N.routes.safetensors`. A large one has parts, `step_N.routes.RANK.safetensors`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from megarl.data.sample import ROUTES, Routes, Sample, route_dtype
from megarl.errors import InputError

_ADVICE = "Restore the step's files as they were written, or remove its routes."


class RouteFormat(NamedTuple):
    """What a model's routes look like."""

    layers: int  # that have experts
    top_k: int
    experts: int


def route_files(samples_file: Path) -> list[Path]:
    return sorted(samples_file.parent.glob(f"{samples_file.stem}.routes*.safetensors"))


def write_routes(samples_file: Path, by_line: Mapping[int, Routes], part: int | None) -> None:
    """The file appears whole, or not at all."""
    number = "" if part is None else f".{part}"
    path = samples_file.with_suffix(f".routes{number}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    tensors = {str(line): np.ascontiguousarray(routes) for line, routes in by_line.items()}
    try:
        save_file(tensors, partial)
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    finally:
        partial.unlink(missing_ok=True)


def check_routes(samples_file: Path, samples: Sequence[Sample], form: RouteFormat) -> None:
    """Refuses a step's routes unless they fit its `samples`, which get them."""
    names = {path: route_names(path) for path in route_files(samples_file)}
    found = [name for own in names.values() for name in own]
    # An episode that failed before its first turn has no routes.
    expected = [str(line) for line, sample in enumerate(samples) if len(sample.response_ids)]
    if sorted(found) != sorted(expected):
        raise InputError(
            f"{samples_file} has {len(samples)} sample(s), so its routes must be named 0 to "
            f"{len(samples) - 1}, each once. There are {len(found)} in "
            f"{', '.join(path.name for path in names)}. {_ADVICE}"
        )
    for path, own in names.items():
        attach_routes(path, {line: samples[line] for line in map(int, own)}, form)


def route_names(path: Path) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def attach_routes(path: Path, by_line: Mapping[int, Sample], form: RouteFormat) -> None:
    """Gives samples their routes, which must be in this file."""
    with _opened(path) as file:
        for line, sample in by_line.items():
            routes = file.get_tensor(str(line))
            problem = _problem(routes, sample, form)
            if problem:
                raise InputError(f"{path}: tensor {line} {problem}. {_ADVICE}")
            sample.inputs[ROUTES] = routes.astype(route_dtype(form.experts), copy=False)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "np") as file:
            yield file
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{path} can't be read ({error}). {_ADVICE}") from None


def _problem(routes: np.ndarray, sample: Sample, form: RouteFormat) -> str | None:
    tokens = len(sample.prompt_ids) + len(sample.response_ids)
    shape = (tokens - 1, form.layers, form.top_k)
    if routes.shape != shape:
        return f"has the shape {routes.shape}, and this model and that line need {shape}"
    if routes.dtype.kind not in "iu" or routes.min() < 0 or routes.max() >= form.experts:
        return f"must hold integers from 0 to {form.experts - 1}"
    ordered = np.sort(routes)
    if (ordered[..., 1:] == ordered[..., :-1]).any():
        return "sends a token to one expert twice"
    return None
