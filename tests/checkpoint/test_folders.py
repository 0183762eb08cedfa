"""One rank's checkpoints on disk: whole or absent, checked, kept and exported."""

import json
import os
import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from megarl.builtin.tiny_model import tiny_model
from megarl.checkpoint import manifest
from megarl.checkpoint.folder import choose, list_steps, newest_whole, verify
from megarl.checkpoint.load import load
from megarl.checkpoint.manifest import DamagedError
from megarl.cli import app
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError, RunError
from tests.support.checkpoints import assert_equal, save, training, without
from tests.support.models import make_samples, plain_model, write_model
from tests.support.processes import megarl

DATA = "__0_0.distcp"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def t(world, model):
    with training(world, model) as made:
        yield made


@pytest.fixture(scope="module")
def original(world, tmp_path_factory):
    """A run of the bundled model. Its best step is the first."""
    run = tmp_path_factory.mktemp("run")
    with training(world, tiny_model()) as t:
        saver = t.saver(run / "checkpoints")
        save(saver, 1, t.models, 0.5)
        t.step(samples=make_samples([(5, [3, 7])], vocab=10))
        save(saver, 2, t.models, 0.25)
    return run


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run") / "checkpoints"


def names(root):
    return sorted(os.listdir(root))


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else data.index(at) + len(at)] ^= 1
    path.write_bytes(data)


def _claim_a_newer_format(path):
    path.write_text(path.read_text().replace('"format": 1', '"format": 5'))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("file", "harm", "reason"),
    [
        (DATA, flip, "has changed"),
        (DATA, os.unlink, "is missing"),
        (DATA, lambda path: os.truncate(path, 100), "has 100 bytes instead of"),
        (".metadata", flip, "has changed"),
        ("tensors.json", flip, "has changed"),
        ("model/config.json", os.unlink, "is missing"),
        ("state.json", lambda path: flip(path, b'"step": '), "has changed"),
        ("manifest.json", lambda path: flip(path, b'"score": '), "has changed"),
        ("manifest.json", _claim_a_newer_format, "has changed"),
        ("manifest.json", os.unlink, "is missing"),
        *(
            ("manifest.json", lambda path, text=text: path.write_bytes(text), "is not a manifest")
            for text in (b"", b"[]", b"{}", b"\xff\0", b'{"format": "1"}')
        ),
    ],
)
def test_damage_is_named_left_in_place_and_passed_over(root, file, harm, reason):
    harm(root / "step_2" / file)
    found, (damage,) = newest_whole(root)
    assert (found.step, found.state, found.score) == (1, {"step": 1}, 0.5)
    assert found.roles == ("actor", "critic", "reference")
    assert damage.startswith(f"{root / 'step_2'} is damaged: {file} {reason}")
    assert names(root) == ["step_1", "step_2"]


def test_a_newer_format_is_refused_and_no_folder_is_no_checkpoint(root, monkeypatch):
    files = json.loads((root / "step_2/manifest.json").read_text())["files"]
    with monkeypatch.context() as newer:
        newer.setattr(manifest, "FORMAT", 2)
        manifest.write_manifest(root / "step_2", 2, None, ["actor"], files)
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        newest_whole(root)
    assert newest_whole(root / "absent") == (None, [])


def test_another_model_is_refused(t, root):
    with pytest.raises(InputError, match=r"another model: the actor's model\.embed_tokens"):
        t.resume(root)
    save(t.saver(root), 3, without(t.models, "critic"))
    with pytest.raises(InputError, match="has no critic"):
        t.resume(root)


def test_the_newest_and_the_best_are_kept_and_damaged_ones_do_not_count(t, tmp_path):
    saver = t.saver(tmp_path, keep=2)
    for step, score in enumerate([0.1, 0.9, None, float("nan"), 0.3], 7):
        save(saver, step, t.models, score)
    assert names(tmp_path) == ["step_10", "step_11", "step_8"]
    flip(tmp_path / "step_11" / DATA)
    for left_over in (".step_12.partial", ".step_9.deleted"):
        (tmp_path / left_over).mkdir()
    saver = t.saver(tmp_path, keep=2)
    assert names(tmp_path) == ["step_10", "step_11", "step_8"]
    save(saver, 12, t.models, 0.95)
    assert names(tmp_path) == ["step_10", "step_11", "step_12"]
    save(saver, 11, t.models)
    assert names(tmp_path) == ["step_10", "step_11", "step_11.damaged", "step_12"]
    assert verify(tmp_path / "step_11").step == 11
    with pytest.raises(DamagedError):
        verify(tmp_path / "step_11.damaged")


def test_a_kill_between_any_two_operations_would_lose_nothing(t, tmp_path, monkeypatch):
    def watched(operation):
        def call(*arguments, **options):
            operation(*arguments, **options)
            found, damage = newest_whole(tmp_path)
            seen.append(
                (found and found.step, damage, [verify(p).step for _, p in list_steps(tmp_path)])
            )

        return call

    saver, seen = t.saver(tmp_path, keep=1), []
    save(saver, 1, t.models)
    for name in ("rename", "unlink", "rmdir", "fsync"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    for score in (None, 0.5, None):
        assert save(saver, 2, t.models, score).error is None
    steps = [step for step, *_ in seen]
    assert steps == sorted(steps) and set(steps) == {1, 2} and not any(d for _, d, _ in seen)
    assert [2, 2] in [visible for *_, visible in seen]
    assert names(tmp_path) == ["step_2"] and verify(tmp_path / "step_2").score == 0.5


def test_a_disk_without_room_is_not_filled(t, root, monkeypatch):
    usage = shutil.disk_usage(root)._replace(free=2**18)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    saver = t.saver(root, keep=1)
    error = save(saver, 3, t.models).error
    assert "is full (0.2 MiB free), and a checkpoint needs 0.5 MiB" in error
    assert names(root) == ["step_1", "step_2"]
    saver.settle()


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("offload", [[], ["optimizer"], ["actor", "critic", "reference"]])
def test_what_changes_after_settling_is_not_saved(
    world, model, tmp_path, monkeypatch, room, offload
):
    def hold_the_first_writer():
        if first.acquire(blocking=False):
            holding.set()
            go.wait(60)

    first, holding, go = threading.Lock(), threading.Event(), threading.Event()
    with training(world, model, {"offload": offload}) as t:
        t.step()
        before, saver = t.weights(), t.saver(tmp_path, 1, hold_the_first_writer)
        saver.start(1, t.models, {}, None)
        assert holding.wait(60)
        if not room:
            monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
            threading.Timer(0.3, go.set).start()
        t.step()
        assert go.is_set() != room  # it waited only if it had to
        after = t.weights()
        t.models["actor"].learner.reset_optimizer()
        go.set()
        saver.finish()
        t.resume(tmp_path)
        assert_equal(t.weights(), before)
        t.step()
        assert_equal(t.weights(), after)


@pytest.mark.parametrize("offload", [[], ["optimizer"]])
def test_a_reset_optimizer_resumes_as_reset(world, model, tmp_path, offload):
    with training(world, model, {"offload": offload}) as t:
        t.step()
        t.models["actor"].learner.reset_optimizer()
        save(t.saver(tmp_path), 1, without(t.models, "reference"))
        t.step()
        expected = t.weights()
        load(verify(tmp_path / "step_1"), t.models, lambda: None)
        t.step()
        assert_equal(t.weights(), expected)


def test_export_chooses_converts_and_carries_the_tokenizer(root, tmp_path):
    (out := tmp_path / "best [1]").mkdir()
    done = command("export", root.parent, out, "--best", "--dtype", "bfloat16")
    assert done.stdout.startswith("step 1 (validation score 0.5) is in ")
    source = {k: p.detach().bfloat16() for k, p in plain_model(tiny_model()).named_parameters()}
    assert_equal(load_file(out / "model-00001-of-00001.safetensors"), source)
    assert json.loads((out / "config.json").read_text())["dtype"] == "bfloat16"
    assert Tokenizer(out).fingerprint == Tokenizer(tiny_model()).fingerprint
    assert [choose(path)[0].step for path in (root.parent, root, root / "step_1")] == [2, 2, 1]

    flip(root / "step_2" / DATA)
    done = command("export", root.parent, tmp_path / "a/b")
    assert "step_2 is damaged" in done.stderr and done.stdout.startswith("step 1 ")
    assert plain_model(tmp_path / "a/b").config.dtype == torch.float32
    for arguments, message in [
        ((root / "step_2", tmp_path / "c"), "step_2 is damaged"),
        ((root, out), "is not an empty folder"),
        ((out, tmp_path / "c"), "holds no checkpoint"),
        ((root, out / "config.json/x"), "not a folder that can be written"),
    ]:
        with pytest.raises(InputError, match=message):
            command("export", *arguments)


def test_a_failed_export_leaves_nothing(root, tmp_path):
    from megarl.checkpoint.export import export

    checkpoint = verify(root / "step_2")
    os.truncate(root / "step_2" / DATA, 1000)
    with pytest.raises(RunError, match="cut short"):
        export(checkpoint, tmp_path / "out")
    assert names(tmp_path) == ["run"]


def test_eval_takes_a_checkpoint(root):
    def scores(path):
        done = megarl("eval", "tiny", f"model.path={path}", "eval.temperature=1", "--json")
        return {k: v for k, v in json.loads(done.stdout).items() if k.startswith("val")}

    untrained = scores(tiny_model())
    assert untrained and scores(root / "step_1") == untrained
