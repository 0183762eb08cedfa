"""Dense weights reach only the engine ranks that hold them, judged by the model's own files."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from megarl.cluster.store import serve_store
from megarl.config.schema import Rollout
from megarl.errors import RunError
from megarl.models.spec import read_spec
from megarl.reshard.canvas import Canvas, check_loaded
from megarl.reshard.changes import ReceivedWeights, SentWeights, encode
from megarl.reshard.engine_cuts import engine_cuts
from megarl.rollout.remote.link import Address, Link
from tests.support.families import write_family
from tests.support.models import write_model
from tests.support.processes import on_ranks
from tests.support.traffic import counting
from tests.support.training import stack

BUCKET = 400_000  # less than the embedding
SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 1003}
# The trainer's axes, and the engine's settings.
CASES = {
    "TP4 to TP4": ({"tp": 4}, {"tp": 4}),
    "PP2 to TP4": ({"pp": 2}, {"tp": 4}),
    "TP2 x PP2 to TP2": ({"tp": 2, "pp": 2}, {"tp": 2}),
    "TP2 x PP2 to TP1": ({"tp": 2, "pp": 2}, {"tp": 1}),
}


def dense_tensors(folder):
    files = [load_file(path) for path in folder.glob("*.safetensors")]
    return {name: t for file in files for name, t in file.items() if ".experts." not in name}


def as_vllm_reads(name, tensor, rank, tp, kv_heads):
    """What vLLM's loader takes of a whole tensor."""
    module = name.split(".")[-2]
    if module in ("embed_tokens", "lm_head"):
        return tensor.split(1024 // tp)[rank]
    if module in ("k_proj", "v_proj") and tp > kv_heads:
        return tensor.chunk(kv_heads)[rank // (tp // kv_heads)]
    if module in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
        return tensor.chunk(tp)[rank]
    if module in ("o_proj", "down_proj") and tensor.ndim == 2:
        return tensor.chunk(tp, 1)[rank]
    return tensor


def load(buckets, folder, rank, tp, kv_heads=2):
    """The names of the tensors that are wrong or missing, and the bytes that the rank holds."""

    def shards(tensors):
        return {n: as_vllm_reads(n, t, rank, tp, kv_heads).clone() for n, t in tensors.items()}

    loaded = {}
    for bucket in buckets:
        loaded |= shards(bucket)
    expected = shards(dense_tensors(folder))
    wrong = [name for name, t in expected.items() if not loaded.get(name, t + 1).equal(t)]
    return wrong, sum(t.nbytes for t in expected.values())


def colocated(world, folder, axes, engine):
    with stack(world, folder, **axes) as s:
        from megarl.reshard.dense_exchange import dense_buckets

        settings = Rollout(engine="vllm", **engine)
        buckets = dense_buckets(s.load().parameters, s.spec, s.groups, settings, BUCKET)
        received = []
        with counting(world, received):
            wrong, held = load(buckets, folder, world.rank % settings.tp, settings.tp)
        return wrong, received[0] / held


def split(world, folder, kv_heads):
    """Rank 0 sends to a replica of ranks 1 and 2, twice."""
    store = serve_store("127.0.0.1") if world.rank == 0 else None
    port = world.from_first(lambda: store.port)
    if world.rank < 3:
        link = Link(Address("127.0.0.1", port, "0", 3), world.rank, world.device)
        link.connect()
    cuts = engine_cuts(read_spec(folder, 1), Rollout(engine="vllm", tp=2))
    tensors = list(dense_tensors(folder).items())
    wrong = []
    held = float("inf")
    received = []
    for size in (3, 7):
        with counting(world, received):
            if world.rank == 0:
                for start in range(0, len(tensors) + size, size):  # the last is empty
                    link.send(dict(tensors[start : start + size]), cuts)
            elif world.rank < 3:
                newly_wrong, held = load(link.receive(), folder, world.rank - 1, 2, kv_heads)
                wrong += newly_wrong
    return wrong, max(received) / held


def changes(world, folder):
    """A trainer at TP2 x PP2 syncs after a few values have changed, then none, then all.

    For each sync: whether two engine ranks have the trainer's bits, and the share of bytes sent.
    """
    with stack(world, folder, dtype="bfloat16", tp=2, pp=2) as s:
        from megarl.reshard.stream import stream_weights

        shards = s.load().parameters
        cuts = engine_cuts(s.spec, Rollout(engine="vllm", tp=2))
        sent = SentWeights(lambda own: stream_weights(own, s.spec, s.groups, BUCKET))
        engines = [ReceivedWeights(cuts, rank) for rank in range(2)]
        outcomes = []
        for version, share in enumerate([0, 0.02, 0, 1]):
            for _, shard in shards:
                shard.data[torch.rand(shard.shape) < share] *= -1.5
            sent.offer(shards, version)
            travelling = (encode(each, cuts)[0] for each in sent.changes()) if version else sent
            buckets = [{name: t.clone() for name, t in each.items()} for each in travelling]
            expected = s.whole(shards)
            exact = [
                as_vllm_reads(name, t, rank, 2, 2).equal(
                    as_vllm_reads(name, expected[name], rank, 2, 2)
                )
                for rank, engine in enumerate(engines)
                for bucket in engine.decode(buckets)
                for name, t in bucket.items()
            ]
            size = sum(t.nbytes for bucket in buckets for t in bucket.values())
            whole = sum(t.nbytes for t in expected.values())
            outcomes.append((exact == [True] * 2 * len(expected), size / whole))
        return outcomes


def watch(world, folder):
    """The most bytes in use during a sync, and the order of its all-to-alls and loads."""
    with stack(world, folder, tp=2, pp=2) as s:
        from megarl.reshard.dense_exchange import dense_buckets

        shards = s.load().parameters
        settings = Rollout(engine="vllm", tp=2)
        with torch.profiler.profile(profile_memory=True) as profile:
            # As in an engine, the loop's variable holds a bucket until the next one is there.
            for _ in dense_buckets(shards, s.spec, s.groups, settings, 2 * BUCKET):
                with torch.profiler.record_function("load"):
                    pass
        events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
        sizes = torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"])
        order = [e.name() for e in events if e.name() in ("load", "c10d::alltoall_base_")]
        return int(sizes.cumsum(0).max()), order


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("dense")
    qwen = write_model(root / "qwen", model_type="qwen2", tie_word_embeddings=True, **SIZES)
    one_head = write_model(root / "llama", num_key_value_heads=1, num_hidden_layers=4, **SIZES)
    glm = write_family(root / "glm", "glm4_moe", num_key_value_heads=2, **SIZES)
    cases = {
        name: (colocated, {"folder": qwen, "axes": axes, "engine": engine})
        for name, (axes, engine) in CASES.items()
    }
    cases["experts"] = colocated, {"folder": glm, "axes": {"tp": 2, "pp": 2}, "engine": {"tp": 2}}
    whole = {"tp": 4, "sync_whole": True}
    cases["whole"] = colocated, {"folder": qwen, "axes": {"tp": 4}, "engine": whole}
    cases["split"] = split, {"folder": one_head, "kv_heads": 1}
    cases["changes"] = changes, {"folder": qwen}
    cases["watch"] = watch, {"folder": one_head}
    return on_ranks(4, cases, root)


def test_each_rank_gets_its_shard_and_little_more(results):
    cases = {name: ranks for name, ranks in results.items() if name not in ("watch", "changes")}
    assert {name: wrong for name, ranks in cases.items() for wrong, _ in ranks if wrong} == {}
    shares = {name: max(share for _, share in ranks) for name, ranks in cases.items()}
    print({name: round(share, 3) for name, share in shares.items()})
    assert shares.pop("whole") > 4
    assert max(shares.values()) <= 1.2
    assert shares["split"] > 1  # the count is real


def test_changes_alone_give_the_same_bits_and_never_take_more_bytes(results):
    for outcomes in results["changes"]:
        exact, shares = zip(*outcomes, strict=True)
        assert all(exact)
        # A changed value takes its 2 bytes, and 4 for its place.
        assert shares == pytest.approx([1, 3 * 0.02, 0, 1], abs=0.01)


def test_two_buckets_of_memory_and_the_next_is_under_way_during_a_load(results):
    for peak, order in results["watch"]:
        assert BUCKET < peak <= 2 * (2 * BUCKET)
        # Here a bucket takes two rounds. The third is the next bucket's first.
        assert order[:4] == [*["c10d::alltoall_base_"] * 3, "load"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("phi3", {}),
        ("llama", {"engine": "vllm_portable"}),
        ("llama", {"engine": "embedded"}),
        ("llama", {"vllm": {"quantization": "fp8"}}),
        ("llama", {"sync_whole": True}),
    ],
)
def test_tensors_go_whole_where_the_split_is_not_certain(tmp_path, family, settings):
    spec = read_spec(write_model(tmp_path), 1)
    known = Rollout(engine="vllm", tp=2)
    assert engine_cuts(spec, known)
    assert not engine_cuts(replace(spec, family=family), known.model_copy(update=settings))


def test_a_loader_that_reads_another_part_is_caught():
    sent = Canvas(torch.device("cpu")).blank({"weight": (4, 2)}, torch.bfloat16)["weight"]
    sent[:2] = 1
    check_loaded([("right", sent[:2])])
    with pytest.raises(RunError, match="wrong holds NaN"):
        check_loaded([("wrong", sent[1:3])])
