"""Run directories, written out from round numbers."""

import json

from megarl.config.load import dump_config, load_config
from megarl.report.reading import read_run

_PHASES = {"train": "update_actor", "sync": "sync_weights", "old": "old_log_prob"}
_PERF = {"busy": "engine_busy_s", "tail": "engine_tail_s", "work": "reward_work_s"}
_PERF |= {"queued": "reward_queued_s", "queued_wait": "reward_queued_wait_s"}
_PERF |= {"generated": "generated_tokens", "trained": "total_num_tokens"}


def step(**given):
    """Short names are phases, or keys of _PERF. The step is as long as its phases."""
    tags = {name: x for name, x in given.items() if "/" in name}
    tags |= {f"perf/{_PERF[name]}": x for name, x in given.items() if name in _PERF}
    phases = {name: x for name, x in given.items() if name not in tags.keys() | _PERF}
    tags |= {f"timing_s/{_PHASES.get(name, name)}": x for name, x in phases.items()}
    usual = {"response_length/limit": 4, "perf/reward_workers": 1, "training/updates": 1}
    return usual | tags | {"timing_s/step": sum(phases.values())}


def write_run(path, steps, *settings, launches=None, planned=10**6, **line):
    """`launches` maps each first step to the digest of its settings."""
    path.mkdir(exist_ok=True)
    (path / "config.yaml").write_text(dump_config(load_config("tiny", settings)))
    starts = {
        first: {"launch": {"ranks": 1, "steps": planned, "settings": digest}}
        for first, digest in (launches or {1: "a"}).items()
    }
    numbers = range(1, len(steps) + 1)
    lines = [{"lengths": [1, 1, 2, 3, 4]} | starts.get(n, {}) | line for n in numbers]
    for name, records in (("metrics.jsonl", steps), ("timeline.jsonl", lines)):
        texts = (json.dumps({"step": n} | r) + "\n" for n, r in zip(numbers, records, strict=True))
        (path / name).write_text("".join(texts))
    return read_run(path)
