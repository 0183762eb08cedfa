"""A step's table, what is worked out from it, and its samples in parts."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from megarl.data.sample import Key, Summary
from megarl.data.sample_files import read_samples, step_files
from megarl.data.summaries import Summaries, summarise
from megarl.errors import InputError
from megarl.monitor import kept_samples
from megarl.monitor.guard import LogGuard
from megarl.monitor.metrics import source_metrics
from megarl.monitor.pace import Pace, PaceLines
from megarl.training.balance import Balance
from megarl.training.lines import Lines
from tests.support import scripted
from tests.support.models import make_samples, with_later_lines

GROUPS = [(5, [1, 17, 8]), (1, [30, 2]), (12, [3, 3, 9])]


def test_ranks_with_other_names_or_no_samples_make_one_table():
    samples = with_later_lines(make_samples(GROUPS))
    samples[0].extras, samples[1].extras = {"b": 2.0}, {"a": 1.0}
    samples[1].data_source = "other"
    shares = [samples[1::2], [], samples[::2]]
    table = scripted.on_ranks(3, lambda world: summarise(shares[world.rank], world))

    def comparable(summary):
        return replace(summary, prompt_digest=summary.prompt_digest[:8], lines=())

    assert list(table) == [comparable(Summary.of(sample)) for sample in samples]
    lines = [comparable(Summary.of(line)) for sample in samples[2:] for line in sample.lines]
    later = table.only(np.arange(len(table)) >= 2)
    assert len(lines) > len(later) and [later.line(i) for i in range(len(later.lines))] == lines
    assert later.places([Key(0, 1), Key(0, 2), Key(2, 2), Key(3, 0)]) == [None, 0, 5, None]


def test_a_source_has_only_the_extras_of_its_own_scored_samples():
    one = Summary(Key(0, 0), 5, 2, "stop", 1.0, {"acc": 1.0}, b"", 0.0, data_source="a")
    others = [
        replace(one, reward=0.0, extras={"acc": math.nan}, finish="length"),
        replace(one, reward=9.0, extras={"acc": 9.0}, left_out=True, response_tokens=5),
        replace(one, extras={}, data_source=""),
    ]
    metrics = source_metrics(Summaries.of([one, *others]))
    figures = {"acc": 1, "reward": 0.5, "share": 0.75, "response_length": 3, "clip_ratio": 1 / 3}
    assert {name: metrics[f"train-source/a/{name}"] for name in figures} == figures
    assert "train-source/unnamed/acc" not in metrics


@pytest.mark.parametrize(("limit", "owners"), [(99, [0, 0, 0, 0, 1]), (30, [0, 0, 1, 1, 2])])
def test_a_prompts_samples_stay_on_one_rank_up_to_the_limit(limit, owners):
    """A bundle of one, two and three takes 17, 28 and 39 tokens."""
    table = Summaries.of([Summary.of(s) for s in make_samples([(8, [10] * 4), (3, [2])])])
    spec = SimpleNamespace(flops=lambda tokens, scored: tokens + scored)
    assert Balance(spec, table, Lines(table)).owners(np.arange(5), 3, limit).tolist() == owners


def test_a_large_step_is_kept_in_parts_that_replay_as_one_file(tmp_path, monkeypatch):
    samples = with_later_lines(make_samples(GROUPS))
    samples = [replace(sample, finish="stop") for sample in samples]
    shares = [samples[1::2], [], samples[::2]]
    path = tmp_path / "step_1.jsonl"

    def keep(world):
        tokenizer = SimpleNamespace(decode_prompt=str, decode_response=str)
        writer = kept_samples.SampleWriter(world, tokenizer, LogGuard())
        held = shares[world.rank]
        writer.start(path, 1, held, summarise(held, world), with_routes=False)
        writer.wait()

    def replayed():
        (found,) = step_files(tmp_path)
        return [(line.key, line.response_ids.tolist()) for line in read_samples(found, 999, 999)]

    scripted.on_ranks(3, keep)
    from_one_file = replayed()
    monkeypatch.setattr(kept_samples, "ONE_FILE_TOKENS", 10)
    scripted.on_ranks(3, keep)
    assert not path.exists() and replayed() == from_one_file
    assert len(from_one_file) == sum(len(sample.lines) for sample in samples)
    (tmp_path / "step_1.part_2_of_3.jsonl").unlink()
    with pytest.raises(InputError, match=r"part_2_of_3\.jsonl is missing"):
        replayed()


def test_a_replicas_pace_is_its_slowest_ranks_under_its_present_name():
    def two_steps(world):
        lines = PaceLines(world)
        for host in ("a", "b" if world.rank == 2 else "a"):
            pace = Pace("engine", world.rank // 2, host, world.rank, (1, 2, 3, 4), world.rank)
            found = lines.gather([pace])
        return found

    assert scripted.on_ranks(3, two_steps)["engine"] == {
        "engine replica 0 (ranks 0, 1 on a)": [1, 1, 2, 3, 4],
        "engine replica 1 (rank 2 on b)": [2, 1, 2, 3, 4],
    }
