import json

import pytest

from megarl.data.sample_files import read_samples, replay_record, step_files, write_records
from megarl.errors import InputError

RECORD = {
    "prompt_ids": [1, 2],
    "response_ids": [3, 4, 5],
    "logprobs": [-0.5, -0.25, 0.0],
    "reward": 0.35,
    "group": 7,
    "finish": "length",
    "versions": [2, 3],
}


def test_the_format_survives_reading_and_writing(tmp_path):
    (tmp_path / "a").write_text(text := 2 * (json.dumps(RECORD) + "\n"))
    samples = read_samples(tmp_path / "a", vocab=6, max_tokens=5)
    assert [s.key for s in samples] == [(7, 0), (7, 1)]
    write_records(tmp_path / "b", map(replay_record, samples))
    assert (tmp_path / "b").read_text() == text


def test_inserted_tokens_survive_reading_and_writing(tmp_path):
    record = RECORD | {"response_mask": [1, 0, 1], "logprobs": [-0.5, 0.0, -0.25]}
    (tmp_path / "a").write_text(json.dumps(record))
    (sample,) = read_samples(tmp_path / "a", vocab=6, max_tokens=5)
    assert sample.spans.tolist() == [[0, 1], [2, 3]]
    assert sample.logprobs.tolist() == [-0.5, -0.25]
    assert replay_record(sample) == record


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"response_ids": [3, 4, 6]}, "ids below 6"),
        ({"response_ids": []}, "one or more ids"),
        ({"prompt_ids": [1.5]}, "prompt_ids must be"),
        ({"prompt_ids": [1, 2, 3]}, "has 6 tokens"),
        ({"logprobs": [0.0]}, "for each response id"),
        ({"reward": float("nan")}, "finite number"),
        ({"response_mask": [1, 0]}, "a 0 or a 1 for each"),
        ({"response_mask": [1, 2, 0]}, "a 0 or a 1 for each"),
        ({"response_mask": [0, 0, 0]}, "must have a 1"),
        ({"finish": "eos"}, "stop or length"),
        ({"group": "a"}, "an integer"),
    ],
)
def test_a_bad_sample_is_named_by_its_line(tmp_path, change, message):
    (tmp_path / "a").write_text(json.dumps(RECORD) + "\n" + json.dumps(RECORD | change))
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        read_samples(tmp_path / "a", vocab=6, max_tokens=5)


def test_steps_go_by_number_and_none_may_be_missing(tmp_path):
    for step in (9, 10, 11):
        (tmp_path / f"step_{step}.jsonl").touch()
    assert [path.stem for path in step_files(tmp_path)] == ["step_9", "step_10", "step_11"]
    (tmp_path / "step_10.jsonl").unlink()
    with pytest.raises(InputError, match="lacks step_10"):
        step_files(tmp_path)
