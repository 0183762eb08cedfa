"""Kept samples: written by run.keep_samples and eval.keep_samples, read by rollout.replay."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from megarl.data.files import read_jsonl
from megarl.data.kept_images import ImageReader, Place, image_fields, without_repeats
from megarl.data.row import Row
from megarl.data.sample import Key, Sample, spans_of
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.data.tokenizer import Tokenizer

_ADVICE = "Use the fields that run.keep_samples=true writes."
_STEP_FILE = re.compile(r"step_(\d+)(?:\.part_\d+_of_(\d+))?\.jsonl")


def replay_record(sample: Sample) -> dict[str, Any]:
    """What a replay needs of a sample."""
    mask = sample.mask
    logprobs = np.zeros(len(mask), np.float32)
    logprobs[mask] = sample.logprobs
    versions = sample.versions.tolist() or [0]  # a failed episode may have none
    record: dict[str, Any] = {
        "prompt_ids": sample.prompt_ids.tolist(),
        "response_ids": sample.response_ids.tolist(),
    }
    if not mask.all():
        record["response_mask"] = mask.astype(int).tolist()
    return record | {
        "logprobs": logprobs.tolist(),
        "reward": sample.reward,
        **({"left_out": True} if sample.left_out else {}),
        "group": sample.key.group,
        "finish": sample.finish,
        "versions": [min(versions), max(versions)],
        **image_fields(sample),
    }


def sample_record(sample: Sample, tokenizer: "Tokenizer") -> dict[str, Any]:
    """The record of one of `Sample.lines`. What people read comes first."""
    readable = {
        "group": sample.key.group,
        "member": sample.key.member,
        "data_source": sample.data_source,
        "reward": sample.reward,
        "extras": {name: x if math.isfinite(x) else None for name, x in sample.extras.items()},
        "failed": sample.failed,
        "finish": sample.finish,
        "prompt": tokenizer.decode_prompt(sample.prompt_ids),
        "response": tokenizer.decode_response(sample.response_ids),
    }
    if sample.course and sample.transcript:
        readable["ending"] = sample.course.ending
        readable["num_turns"] = sample.course.num_turns
        readable["messages"] = sample.transcript.messages
    return readable | replay_record(sample)


def validation_record(sample: Sample, row: Row, tokenizer: "Tokenizer") -> dict[str, Any]:
    """A sample's line, with what `megarl score` needs to score it again."""
    return sample_record(sample, tokenizer) | {
        "row": row.where,
        "ground_truth": row.ground_truth,
        "extra_info": row.extra_info,
        "opening": row.opening,
    }


def write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    write_lines(path, as_lines(records))


def as_lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    """The records as JSONL, with each image's content at its first line alone."""
    return (json.dumps(record, default=str) + "\n" for record in without_repeats(records))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """The file appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def part_path(path: Path, part: int, parts: int) -> Path:
    """One of the files that stand in for a large step's `step_N.jsonl`."""
    return path.with_suffix(f".part_{part}_of_{parts}.jsonl")


def part_files(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{path.stem}.part_*_of_*.jsonl"))


def step_files(folder: Path) -> list[Path]:
    """The steps in a folder of samples, or in a run directory's, in order.

    A step that is in parts has the name of its one file too.
    """
    if (folder / "samples").is_dir():
        folder /= "samples"
    named = (_STEP_FILE.fullmatch(path.name) for path in folder.glob("step_*"))
    steps = {int(match[1]): folder / f"step_{match[1]}.jsonl" for match in named if match}
    if not steps:
        raise InputError(
            f"rollout.replay: {folder} has no step_N.jsonl. Write some with run.keep_samples=true."
        )
    missing = sorted(set(range(min(steps), max(steps))) - steps.keys())
    if missing:
        raise InputError(f"rollout.replay: {folder} lacks step_{missing[0]}.jsonl. Restore it.")
    return [steps[step] for step in sorted(steps)]


def read_samples(
    path: Path, vocab: int, max_tokens: int, place: Place | None = None
) -> list[Sample]:
    """A step's kept samples, checked against the model's vocabulary and the run's limit.

    Each line is a sample of its own here. The lines of an episode have one key.
    """
    files = files_of_step(path)
    samples = [sample for file in files for sample in read_file(file, vocab, max_tokens, place)]
    if not samples:
        raise InputError(f"{path} has no samples. Remove it, or write it again.")
    # The lines of parts come as one file would have them.
    return samples if files == [path] else sorted(samples, key=lambda sample: sample.key)


def files_of_step(path: Path) -> list[Path]:
    """A step's one file, or else its parts."""
    named = [match for part in part_files(path) if (match := _STEP_FILE.fullmatch(part.name))]
    if path.exists() or not named:
        return [path]
    count = int(named[0][2])
    parts = [part_path(path, number, count) for number in range(count)]
    present = {match[0] for match in named}
    for part in parts:
        if part.name not in present:
            raise InputError(f"rollout.replay: {part} is missing. Restore it.")
    return parts


def read_file(path: Path, vocab: int, max_tokens: int, place: Place | None) -> list[Sample]:
    """`read_samples`, for one of `files_of_step`."""
    is_part = ".part_" in path.name
    if is_part and not path.stat().st_size:  # a rank may have held no sample
        return []
    samples = []
    members = _Members(is_part)
    reader = ImageReader(place)
    for where, record in read_jsonl(path):
        try:
            sample = _parse(record, vocab, members)
            sample.images = reader.images(record)
        except KeyError as error:
            raise InputError(f"{where} lacks {error}. {_ADVICE}") from None
        except (TypeError, ValueError, OverflowError, IndexError, InputError) as error:
            raise InputError(f"{where}: {error}. {_ADVICE}") from None
        tokens = len(sample.prompt_ids) + len(sample.response_ids)
        if tokens > max_tokens:
            raise InputError(
                f"{where} has {tokens} tokens, and this run allows {max_tokens}. "
                "Raise data.max_prompt_tokens or rollout.max_response_tokens."
            )
        samples.append(sample)
    return samples


def join_lines(lines: Iterable[Sample]) -> list[Sample]:
    """A sample for each key, with the others of that key as its later lines."""
    samples: dict[Key, Sample] = {}
    for line in lines:
        if line.key in samples:
            samples[line.key].later_lines.append(line)
        else:
            samples[line.key] = line
    return list(samples.values())


class _Members:
    """Numbers each group's responses as they appear. Lines with one `member` are one episode.

    A part may have only some of a group, so it keeps the numbers that it gives.
    """

    def __init__(self, is_part: bool) -> None:
        self._is_part = is_part
        self._counts = Counter[int]()
        self._episodes: dict[tuple[int, int], tuple[Key, float]] = {}  # each with its reward

    def key(self, group: int, record: dict[str, Any]) -> Key:
        member = record.get("member")
        if member is not None and not isinstance(member, int):
            raise ValueError("member must be an integer")
        if self._is_part and (member is None or not 0 <= member < 2**31):
            raise ValueError("in a part, member must be an integer from 0, of at most 31 bits")
        if member is not None and (group, member) in self._episodes:
            key, reward = self._episodes[group, member]
            if record["reward"] != reward:
                raise ValueError("lines with one group and member must have one reward")
            return key
        key = Key(group, record["member"] if self._is_part else self._counts[group])
        self._counts[group] += 1
        if member is not None:
            self._episodes[group, member] = key, record["reward"]
        return key


def _parse(record: dict[str, Any], vocab: int, members: "_Members") -> Sample:
    never_began = record.get("left_out") is True and record["response_ids"] == []  # an episode
    for name in ("prompt_ids",) if never_began else ("prompt_ids", "response_ids"):
        ids = np.array(record[name])
        if ids.ndim != 1 or ids.dtype.kind != "i" or ids.min() < 0 or ids.max() >= vocab:
            raise ValueError(f"{name} must be a list of one or more ids below {vocab}")
    response = np.array(record["response_ids"], np.int32)
    logprobs = np.array(record["logprobs"], np.float32)
    if logprobs.shape != response.shape or not np.isfinite(logprobs).all():
        raise ValueError("logprobs must hold one finite number for each response id")
    if not isinstance(record["reward"], int | float) or not math.isfinite(record["reward"]):
        raise ValueError("reward must be a finite number")
    if record["finish"] not in ("stop", "length"):
        raise ValueError("finish must be stop or length")
    group = record["group"]
    if not isinstance(group, int) or group.bit_length() > 63:
        raise ValueError("group must be an integer of at most 63 bits")
    oldest, newest = record["versions"]
    mask = _mask(record.get("response_mask"), len(response))
    versions = np.full(mask.sum(), newest, np.int32)
    versions[:1] = oldest
    key = members.key(group, record)
    prompt = np.array(record["prompt_ids"], np.int32)
    finish = record["finish"]
    spans = spans_of(mask)
    sample = Sample(
        key, prompt, response, logprobs[mask], versions, finish, record["reward"], spans=spans
    )
    sample.data_source = str(record.get("data_source") or "")
    sample.extras = _extras(record.get("extras") or {})
    sample.failed = never_began or record.get("failed") is True
    sample.left_out = record.get("left_out", False)
    if not isinstance(sample.left_out, bool):
        raise ValueError("left_out must be true or false")
    return sample


def _extras(given: Any) -> dict[str, float]:
    """The reward's fields, of which GDPO and ReMax make their advantages."""
    if not isinstance(given, dict):
        raise ValueError("extras must map names to numbers")
    return {name: math.nan if value is None else float(value) for name, value in given.items()}


def _mask(given: Any, length: int) -> NDArray[np.bool_]:
    if given is None:
        return np.ones(length, bool)
    if not isinstance(given, list) or len(given) != length or any(x not in (0, 1) for x in given):
        raise ValueError("response_mask must hold a 0 or a 1 for each response id")
    if not any(given):
        raise ValueError("response_mask must have a 1, or the sample trains nothing")
    return np.array(given, bool)
