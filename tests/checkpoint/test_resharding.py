"""What one layout or optimizer saves, any other continues."""

import json
import math
import resource
import shutil
import signal
import threading
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from megarl.checkpoint.boxes import cut
from megarl.checkpoint.export import export
from megarl.checkpoint.folder import Team, newest_whole, verify
from megarl.cluster.layout import Layout
from megarl.errors import RunError
from megarl.models.ownership import Place, held
from megarl.models.table import weight_table
from tests.support.checkpoints import SAMPLES, assert_equal, save, training, without
from tests.support.models import make_spec, plain_model, plain_scores, write_model
from tests.support.processes import on_ranks
from tests.support.training import TEMPERATURE, nudged

MODELS = {  # the vocabulary of 101 divides by no TP size
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True, "num_hidden_layers": 3},
    "untied": {"model_type": "qwen3", "head_dim": 8},
}
ALL = {"offload": ["gradients", "optimizer", "actor", "critic", "reference"]}
WEIGHTS = {"offload": ["actor", "critic", "reference"]}  # float32 masters are parked with them
SAVED = {  # ranks, arguments
    "tied": (4, {"model": "tied", "tp": 2, "pp": 2}),
    "untied": (4, {"model": "untied", "tp": 2, "pp": 2, "memory": WEIGHTS}),
    "bf16": (4, {"model": "tied", "pp": 2, "dtype": "bfloat16"}),
    "host": (3, {"model": "tied", "memory": ALL}),
    "bf16 host": (
        3,
        {"model": "untied", "dtype": "bfloat16", "memory": {"optimizer_step": "host"}},
    ),
}
ELSEWHERE = {  # what was saved, ranks, arguments
    "CP2 DP2": ("tied", 4, {"cp": 2}),
    "TP2 CP2, Adam on the host": ("untied", 4, {"tp": 2, "cp": 2, "memory": ALL}),
    "DP3": ("untied", 3, {}),
    "DP3, stepping on the host": ("tied", 3, {"memory": {"optimizer_step": "host"}}),
    "PP3, from the host's Adam": ("host", 3, {"pp": 3, "memory": WEIGHTS}),
    "one rank": ("tied", 1, {}),
    "one rank, untied": ("untied", 1, {}),
    "one rank, from DP3": ("host", 1, {}),
}


def unbroken(world, model, root, **arguments):
    """Saves before any step and after two, the second time from a thread. Then takes a third."""
    with training(world, model, frozen=model.with_name("frozen"), **arguments) as t:
        saver = t.saver(root)
        save(saver, 0, without(t.models, "reference"))
        t.step(), t.step()
        before, scored = t.weights(), logprobs(t)
        (thread := threading.Thread(target=saver.start, args=(2, t.models, {}, None))).start()
        thread.join()
        metrics = t.step()
        saver.finish()
        assert [saved.error for saved in saver.take()] == [None]
        return before, metrics, t.weights(), scored


def logprobs(t):
    actor, (update,) = t.models["actor"].learner, t.stack.pack(SAMPLES)
    actor.weights.fetch()
    actor.network.score(update.packs, "old")
    return [pack.columns.get("old") for pack in update.packs]


def resumed(world, model, root, **arguments):
    with training(world, model, **arguments) as t:
        t.resume(root)
        return t.weights(), t.step(), t.weights()


def one_rank_is_full(world, model, root):
    with training(world, model) as t:
        saver, limits = t.saver(root, keep=1), resource.getrlimit(resource.RLIMIT_FSIZE)
        save(saver, 1, t.models)
        if world.rank == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        failed = save(saver, 2, t.models)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        world.barrier()
        left = world.gather(sorted(path.name for path in root.iterdir()))[0]
        return failed, left, save(saver, 3, t.models)


def one_rank_finds_damage(world, root):
    if world.rank == 0:
        file = shutil.copytree(root / "step_3", root / "step_4") / "__2_0.distcp"
        file.write_bytes(file.read_bytes()[::-1])
    world.barrier()
    found, damage = newest_whole(root, Team(world.rank, world.size, world.gather))
    return found.step, damage


def skipping(world, model, **arguments):
    """One rank's samples alone are spoilt."""
    with training(world, model, **arguments) as t:
        t.step(), t.step()
        before, skipped = t.weights(), t.step(spoil=world.rank == 1)
        assert_equal(t.weights(), before)
        third = t.weights(), t.step(), t.weights()
        t.step(spoil=True), t.step(spoil=True)
        with pytest.raises(RunError, match=r"actor's gradient norm is nan, .* 3 update"):
            t.step(spoil=True)
        return skipped, third


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {}
    for name, fields in MODELS.items():
        found[name] = write_model(tmp_path_factory.mktemp("model") / "actor", **fields)
        nudged(found[name], found[name].with_name("frozen"))
    return found


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {name: tmp_path_factory.mktemp("checkpoints") for name in (*SAVED, "full")}


@pytest.fixture(scope="module")
def results(world, models, roots, tmp_path_factory):
    calls = {4: {}, 3: {}, 1: {}}
    for name, (ranks, arguments) in SAVED.items():
        arguments = arguments | {"model": models[arguments["model"]], "root": roots[name]}
        calls[ranks][name] = unbroken, arguments
        calls[ranks][name, "again"] = resumed, arguments
    for name, (source, ranks, arguments) in ELSEWHERE.items():
        model = models[SAVED[source][1]["model"]]
        calls[ranks][name] = resumed, {"model": model, "root": roots[source], **arguments}
    calls[3]["full"] = one_rank_is_full, {"model": models["tied"], "root": roots["full"]}
    calls[3]["damage"] = one_rank_finds_damage, {"root": roots["full"]}
    calls[3]["skipping"] = skipping, {"model": models["tied"], "memory": ALL}
    done = {}
    for ranks in (4, 3):
        done |= on_ranks(ranks, calls[ranks], tmp_path_factory.mktemp("ranks"))
    return done | {name: [call(world, **kwargs)] for name, (call, kwargs) in calls[1].items()}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_layout_continues_bit_for_bit(results, name):
    for (before, metrics, after, _), again in zip(
        results[name], results[name, "again"], strict=True
    ):
        assert_equal(again[0], before)
        assert again[1] == metrics
        assert_equal(again[2], after)


@pytest.mark.parametrize("name", ELSEWHERE)
def test_another_layout_takes_the_same_next_step(results, name):
    before, metrics, after, _ = results[ELSEWHERE[name][0]][0]
    for loaded, found, stepped in results[name]:
        assert_equal(loaded, before)
        assert found == pytest.approx(metrics, rel=1e-4, abs=1e-6)
        for key in (key for key in after if not key.startswith("reference")):
            change = (after[key] - before[key]).norm()
            rounding = torch.finfo().eps * after[key].norm()
            assert change > 0 and (stepped[key] - after[key]).norm() < 1e-4 * change + rounding, key


@pytest.mark.parametrize("name", ["tied", "bf16"])
def test_megatron_opens_it(results, roots, name):
    from megatron.core import dist_checkpointing

    path, before = roots[name] / "step_2", results[name][0][0]
    plain = dist_checkpointing.load_plain_tensors(str(path))
    assert plain.pop("adam_steps") == {"actor": 2, "critic": 2, "reference": 0}
    trained = [key for key in before if not key.startswith("reference")]
    moments = {k.replace("weight", kind, 1) for k in trained for kind in ("exp_avg", "exp_avg_sq")}
    assert plain.keys() == before.keys() | moments
    assert_equal({key: plain[key].to(t.dtype) for key, t in before.items()}, before)
    assert all(plain[key].min() >= 0 for key in moments if "exp_avg_sq" in key)

    key = "actor/weight/model.layers.1.mlp.down_proj.weight"
    half = dist_checkpointing.ShardedTensor.from_rank_offsets(key, torch.empty(48, 36), (1, 1, 2))
    found = dist_checkpointing.load({"w": half}, str(path), validate_access_integrity=False)
    assert found["w"].equal(plain[key][:, 36:])


@pytest.mark.parametrize("name", MODELS)
def test_an_untrained_export_is_its_source(results, models, roots, name, tmp_path):
    def tensors(folder):
        return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}

    export(verify(roots[name] / "step_0"), out := tmp_path / "out", shard_bytes=40_000)
    assert_equal(tensors(out), tensors(models[name]))
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 3
    assert all(key in load_file(out / file) for key, file in index["weight_map"].items())


@pytest.mark.parametrize("name", MODELS)
def test_an_export_gives_the_trainers_logprobs(results, roots, name, tmp_path):
    export(verify(roots[name] / "step_2"), tmp_path / "out")
    model = plain_model(tmp_path / "out")
    expected = torch.cat([plain_scores(model, s, TEMPERATURE)[0] for s in SAMPLES]).float()
    ours = torch.cat([torch.from_numpy(scores) for scores in results[name][-1][3]])
    torch.testing.assert_close(ours.sort().values, expected.sort().values, atol=1e-4, rtol=0)


def test_a_bfloat16_run_exports_the_weights_that_it_sampled_with(results, roots, tmp_path):
    assert export(verify(roots["bf16"] / "step_2"), tmp_path / "out")[0] == "bfloat16"
    found = load_file(tmp_path / "out/model-00001-of-00001.safetensors")
    weights = results["bf16"][0][0].items()
    assert_equal(found, {k.split("/")[2]: t for k, t in weights if k.startswith("actor")})


def test_all_ranks_learn_that_one_could_not_write(results, roots):
    for failed, left, later in results["full"]:
        assert "is full" in failed.error and f"needs {failed.bytes / 2**20:.1f} MiB" in failed.error
        assert left == ["step_1"]
        assert later.error is None
    assert not (roots["full"] / "step_1").exists()


def test_all_ranks_learn_of_damage_that_one_found(results):
    for step, (damage,) in results["damage"]:
        assert step == 3 and "step_4 is damaged: __2_0.distcp has changed" in damage


def test_all_ranks_skip_an_update_and_it_leaves_no_trace(results):
    for (skipped, third), expected in zip(results["skipping"], results["host"], strict=True):
        assert skipped == {"actor/skipped_updates": 1.0, "critic/skipped_updates": 1.0}
        assert third[1] == expected[1] and third[1]["actor/skipped_updates"] == 0
        for key, tensor in third[2].items():
            assert key.startswith("reference") or tensor.equal(expected[2][key]), key


@given(st.sampled_from([1, 2, 4]), st.integers(5, 23), st.integers(1, 60), st.data())
def test_boxes_rebuild_every_element_once_from_any_flat_split(tp, vocab, most, data):
    spec = make_spec(layers=1, hidden=5, ffn=8, head_dim=2, vocab=vocab, qkv_bias=True)
    entry = data.draw(st.sampled_from(weight_table(spec, Layout(tp=tp))))
    numbers = torch.arange(1, 10**4).split(10**3)
    wholes = {
        k: n[: math.prod(s)].view(s)
        for (k, s), n in zip(entry.shapes.items(), numbers, strict=False)
    }
    joined = torch.cat([wholes[k].narrow(entry.dim, a, n) for k, a, n in entry.runs], entry.dim)
    if entry.shard_length and (padding := entry.shard_length * tp - joined.shape[entry.dim]):
        joined = torch.cat([joined, joined.new_full((padding, 5), -1)])
    rebuilt = {name: torch.zeros_like(whole) for name, whole in wholes.items()}
    for rank, shard in enumerate(joined.chunk(tp if entry.shard_length else 1, entry.dim)):
        flat = shard.flatten()
        pieces = held(entry, Place(rank))
        edges = sorted(data.draw(st.sets(st.integers(0, len(flat)), max_size=4)) | {0, len(flat)})
        for start, stop in pairwise(edges):
            for box in cut(pieces, entry.dim, shard.shape, start, stop - start, most):
                assert math.prod(box.sizes) <= max(most, math.prod(shard.shape[1:]))
                place = tuple(slice(a, a + n) for a, n in zip(box.offsets, box.sizes, strict=True))
                rebuilt[box.name][place] += flat[start:stop][box.span].view(box.sizes)
    assert_equal(rebuilt, wholes)
