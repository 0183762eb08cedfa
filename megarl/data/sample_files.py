"""`samples/step_N.jsonl`: written by run.keep_samples, read by rollout.replay."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from megarl.data.files import read_jsonl
from megarl.data.sample import Key, Sample
from megarl.errors import InputError


def write_samples(path: Path, samples: Iterable[Sample]) -> None:
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        for s in samples:
            record = {
                "prompt_ids": s.prompt_ids.tolist(),
                "response_ids": s.response_ids.tolist(),
                "logprobs": s.logprobs.tolist(),
                "reward": s.reward,
                "group": s.key.group,
                "finish": s.finish,
                "versions": [int(s.versions.min()), int(s.versions.max())],
            }
            file.write(json.dumps(record) + "\n")
    partial.replace(path)


def step_files(folder: Path) -> list[Path]:
    """The steps in a folder of samples, or in a run directory's, in order."""
    if (folder / "samples").is_dir():
        folder /= "samples"
    named = (re.fullmatch(r"step_(\d+)\.jsonl", path.name) for path in folder.glob("step_*"))
    steps = {int(match[1]): folder / match[0] for match in named if match}
    if not steps:
        raise InputError(
            f"rollout.replay: {folder} has no step_N.jsonl. Write some with run.keep_samples=true."
        )
    if missing := sorted(set(range(min(steps), max(steps))) - steps.keys()):
        raise InputError(f"rollout.replay: {folder} lacks step_{missing[0]}.jsonl. Restore it.")
    return [steps[step] for step in sorted(steps)]


def read_samples(path: Path, vocab: int, max_tokens: int) -> list[Sample]:
    samples, members = [], Counter[int]()
    for where, record in read_jsonl(path):
        try:
            sample = _parse(record, vocab, members)
        except KeyError as error:
            raise InputError(f"{where} lacks {error}. See docs/runs.md for the format.") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{where}: {error}. See docs/runs.md for the format.") from None
        if (tokens := len(sample.prompt_ids) + len(sample.response_ids)) > max_tokens:
            raise InputError(
                f"{where} has {tokens} tokens, and this run allows {max_tokens}. "
                "Raise data.max_prompt_tokens or rollout.max_response_tokens."
            )
        samples.append(sample)
    if not samples:
        raise InputError(f"{path} has no samples. Remove it, or write it again.")
    return samples


def _parse(record: dict[str, Any], vocab: int, members: Counter[int]) -> Sample:
    for name in ("prompt_ids", "response_ids"):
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
    if not isinstance(group := record["group"], int):
        raise ValueError("group must be an integer")
    oldest, newest = record["versions"]
    versions = np.full(len(response), newest, np.int32)
    versions[0] = oldest
    key = Key(group, members[group])
    members[group] += 1
    prompt = np.array(record["prompt_ids"], np.int32)
    return Sample(key, prompt, response, logprobs, versions, record["finish"], record["reward"])
