from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from megarl.data.route_files import RouteFormat, attach_routes, check_routes
from megarl.data.sample import ROUTES
from megarl.data.summaries import summarise
from megarl.errors import InputError
from megarl.monitor import kept_routes, kept_samples
from megarl.monitor.guard import LogGuard
from megarl.monitor.kept_samples import SampleWriter
from megarl.rollout import replay
from tests.support import scripted
from tests.support.models import make_samples

FORMAT = RouteFormat(layers=3, top_k=2, experts=300)
GROUPS = [(4, [1, 5]), (1, [2])]
TOKENIZER = SimpleNamespace(decode_prompt=str, decode_response=str)


def routed_samples():
    random = np.random.default_rng(0)
    samples = make_samples(GROUPS)
    for sample in samples:
        tokens = len(sample.prompt_ids) + len(sample.response_ids) - 1
        routes = random.random((tokens, 3, 300)).argsort()[..., :2]
        sample.inputs[ROUTES] = routes.astype(np.uint16)
    return samples


def keep(path, held, world):
    writer = SampleWriter(world, TOKENIZER, LogGuard())
    writer.start(path, 1, held, summarise(held, world), with_routes=True)
    writer.wait()


def test_routes_come_back_from_one_file_or_from_parts(world, tmp_path, monkeypatch):
    path = tmp_path / "step_1.jsonl"
    (tmp_path / "step_10.routes.safetensors").touch()
    written = routed_samples()
    for limit, name in [(10**6, "step_1.routes.safetensors"), (10, "step_1.routes.0.safetensors")]:
        monkeypatch.setattr(kept_routes, "ONE_FILE_BYTES", limit)
        keep(path, written[::-1], world)
        assert [file.name for file in tmp_path.glob("step_1.routes*")] == [name]
        assert np.array_equal(load_file(tmp_path / name)["2"], written[2].inputs[ROUTES])
        samples = make_samples(GROUPS)
        attach_routes(tmp_path / name, {1: samples[1]}, FORMAT)
        assert [bool(sample.inputs) for sample in samples] == [False, True, False]
        assert np.array_equal(samples[1].inputs[ROUTES], written[1].inputs[ROUTES])
    keep(path, make_samples(GROUPS), world)
    assert not list(tmp_path.glob("step_1.routes*"))


@pytest.mark.parametrize("limit", [10, 10**6])
def test_a_replay_reads_each_file_once_and_deals_every_sample_its_routes(
    tmp_path, monkeypatch, limit
):
    monkeypatch.setattr(kept_routes, "ONE_FILE_BYTES", limit)
    monkeypatch.setattr(kept_samples, "ONE_FILE_TOKENS", limit)
    path = tmp_path / "step_1.jsonl"
    written = [replace(sample, finish="stop") for sample in routed_samples()]
    shares = [written[1:], [], written[:1]]  # so a group lies in two parts
    scripted.on_ranks(3, lambda world: keep(path, shares[world.rank], world))

    read = []
    read_file = replay.read_file
    monkeypatch.setattr(replay, "read_file", lambda *how: read.append(how[0]) or read_file(*how))
    job = SimpleNamespace(
        spec=SimpleNamespace(vocab=999),
        config=SimpleNamespace(max_sequence_tokens=99),
        place_image=None,
        route_format=FORMAT,
    )
    hands = scripted.on_ranks(2, lambda w: w.gather(replay.replayed_samples(path, job, w)))
    assert sorted(read) == sorted(tmp_path.glob("*.jsonl"))
    assert sorted(map(len, hands)) == [1, 2]
    found = {sample.key: sample.inputs[ROUTES].tolist() for hand in hands for sample in hand}
    assert found == {sample.key: sample.inputs[ROUTES].tolist() for sample in written}


def test_any_integer_type_is_read(tmp_path):
    written = routed_samples()
    tensors = {str(i): each.inputs[ROUTES].astype(np.int64) for i, each in enumerate(written)}
    save_file(tensors, tmp_path / "step_1.routes.safetensors")
    samples = make_samples(GROUPS)
    check_routes(tmp_path / "step_1.jsonl", samples, FORMAT)
    assert [s.prompt_digest() for s in samples] == [s.prompt_digest() for s in written]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop("1"), "has 3 sample.*There are 2"),
        (lambda t: t.update({"7": t["1"].copy()}), "has 3 sample.*There are 4"),
        (lambda t: t.update({"1": t["1"][1:]}), r"tensor 1 has the shape \(7, 3, 2\).*\(8, 3, 2\)"),
        (lambda t: t.update({"0": t["0"] + 300}), "integers from 0 to 299"),
        (lambda t: t.update({"0": t["0"] * 1.0}), "integers from 0 to 299"),
        (lambda t: t.update({"2": t["2"] * 0}), "tensor 2 sends a token to one expert twice"),
    ],
)
def test_routes_that_do_not_fit_are_refused(spoil, message, tmp_path):
    tensors = {str(line): each.inputs[ROUTES] for line, each in enumerate(routed_samples())}
    spoil(tensors)
    save_file(tensors, tmp_path / "step_1.routes.safetensors")
    with pytest.raises(InputError, match=message):
        check_routes(tmp_path / "step_1.jsonl", make_samples(GROUPS), FORMAT)


def test_a_torn_file_is_refused(tmp_path):
    (tmp_path / "step_1.routes.safetensors").write_bytes(b"\x10\0\0")
    with pytest.raises(InputError, match="can't be read"):
        check_routes(tmp_path / "step_1.jsonl", make_samples(GROUPS), FORMAT)
