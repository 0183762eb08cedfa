from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from megarl.data.route_files import RouteFormat, attach_routes
from megarl.data.sample import ROUTES
from megarl.data.summaries import summarise
from megarl.errors import InputError
from megarl.monitor import kept_routes
from megarl.monitor.guard import LogGuard
from megarl.monitor.kept_samples import SampleWriter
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
        attach_routes(path, samples, range(1, 3, 2), FORMAT)
        assert [bool(sample.inputs) for sample in samples] == [False, True, False]
        assert np.array_equal(samples[1].inputs[ROUTES], written[1].inputs[ROUTES])
    keep(path, make_samples(GROUPS), world)
    assert not list(tmp_path.glob("step_1.routes*"))


def test_any_integer_type_is_read(tmp_path):
    written = routed_samples()
    tensors = {str(i): each.inputs[ROUTES].astype(np.int64) for i, each in enumerate(written)}
    save_file(tensors, tmp_path / "step_1.routes.safetensors")
    samples = make_samples(GROUPS)
    attach_routes(tmp_path / "step_1.jsonl", samples, range(3), FORMAT)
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
        attach_routes(tmp_path / "step_1.jsonl", make_samples(GROUPS), range(3), FORMAT)


def test_a_torn_file_is_refused(tmp_path):
    (tmp_path / "step_1.routes.safetensors").write_bytes(b"\x10\0\0")
    with pytest.raises(InputError, match="can't be read"):
        attach_routes(tmp_path / "step_1.jsonl", make_samples(GROUPS), range(3), FORMAT)
