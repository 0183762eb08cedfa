"""Offload and recovery change memory, and nothing else."""

import os
from functools import partial

import pytest
import torch

from tests.support.memory import assert_same_steps, gradients_under, offloaded_steps
from tests.support.models import make_samples, write_model
from tests.support.processes import megarl, on_ranks, read_jsonl
from tests.support.training import assert_same_update

SAMPLES = make_samples([(5, [1, 17, 8]), (1, [30, 2]), (12, [3, 3, 9, 21]), (7, [6])])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.02)])
def test_an_optimizer_on_the_host_steps_as_megatrons_does(world, folder, dtype, tolerance):
    assert_same_steps(offloaded_steps(world, folder, SAMPLES, dtype), tolerance)


def run_out_above(tokens, network):
    """In the first rank's backward pass, when some gradients have been added already."""

    def watch(layer, _, output):
        def fail(gradient):
            if len(gradient) > tokens * {"none": 1, "selective": 2, "full": 3}[network.recompute]:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1 GiB")

        if output[0].requires_grad and network.groups.world.rank == 0:
            output[0].register_hook(fail)

    network.chunks[0].decoder.layers[0].register_forward_hook(watch)


@pytest.mark.parametrize(("tokens", "recompute"), [(50, "none"), (12, "full")])
def test_an_update_that_runs_out_of_memory_is_repeated(world, folder, tokens, recompute):
    plain, squeezed, retries, mode = gradients_under(
        world, folder, SAMPLES, partial(run_out_above, tokens)
    )
    assert_same_update(squeezed, plain)
    assert retries > 1
    assert mode == recompute


def test_one_data_parallel_rank_recovers_while_the_other_waits(folder, tmp_path):
    case = (
        gradients_under,
        {"folder": folder, "samples": SAMPLES, "squeeze": partial(run_out_above, 35)},
    )
    first, second = on_ranks(2, {"dp": case}, tmp_path)["dp"]
    assert_same_update(first[1], first[0])
    assert first[2] > 0 == second[2]


def fail_on_the_last_rank():
    from megarl.kernels.head import Head

    def backward(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has")

    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        Head.backward = backward


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_a_way_out_the_run_stops_and_says_what_to_change(world, tmp_path, ranks):
    settings = [f"run.dir={tmp_path}", "data.val=[]", f"parallel.tp={ranks}"]
    text = megarl(
        "train", "tiny", *settings, ranks=ranks, status=1, before=fail_on_the_last_rank
    ).stderr
    assert f"rank {ranks - 1} ran out of GPU memory in the update phase" in text
    assert "The plan had" in text and "Lower memory.tokens_per_microbatch" in text
    assert ("repeats the update" in text) == (ranks == 1)
    assert "Traceback" not in text


@pytest.mark.parametrize("estimator", ["k3", "exact"])
def test_a_run_with_everything_offloaded_is_the_same_run(world, tmp_path, estimator):
    later = "{tokens: 5, from_step: 3, reset_reference: true, reset_optimizer: true}"
    settings = [
        f"rollout.max_response_tokens=[{{tokens: 4}}, {later}]",
        "run.steps=4",
        "data.val=[]",
    ]
    settings += ["algorithm.name=ppo", f"algorithm.kl={{coef: 0.1, estimator: {estimator}}}"]
    settings += ["algorithm.prompts_per_update=2", "rollout.prompts_per_step=4"]
    tags, runs = ["actor/loss", "actor/kl_loss", "actor/grad_norm", "critic/vf_loss"], []
    for offload in ("none", "all"):
        more = [f"memory.offload={offload}", f"memory.engine_sleep={offload == 'all'}"]
        done = megarl("train", "tiny", f"run.dir={tmp_path / offload}", *settings, *more)
        assert "step 4/4" in done.stdout
        steps = read_jsonl(tmp_path / offload / "metrics.jsonl")
        runs.append([step[tag] for step in steps for tag in tags])
    assert runs[1] == pytest.approx(runs[0], rel=1e-3)
