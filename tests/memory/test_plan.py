"""The plan's arithmetic and choices. tools/bench_memory.py compares it with a real card."""

import json
import re
import shlex
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megarl.cluster.layout import Layout
from megarl.config.load import load_config
from megarl.errors import InputError
from megarl.memory import footprint
from megarl.memory.hardware import GIB, USABLE, Hardware, find_card, host_limit, usual_card
from megarl.memory.host import checkpoint_bytes
from megarl.memory.layouts import open_layouts
from megarl.memory.parameters import parameters
from megarl.memory.plan import Plan, choose, leanest
from megarl.memory.setup import Packing, Setup
from megarl.memory.startup import plan_on_gpus
from megarl.memory.workload import Workload, read_workload
from megarl.models.spec import read_spec
from tests.support.models import QWEN_1_5B, plain_model, write_model
from tests.support.processes import megarl, on_ranks, python
from tests.support.training import stack

QWEN_7B = replace(QWEN_1_5B, hidden=3584, ffn=18944, heads=28, kv_heads=4, tied=False)


def workload(*overrides, spec=QWEN_1_5B):
    base = ["algorithm.kl.coef=0.1", "data.max_prompt_tokens=1024", "data.val=[]"]
    config = load_config("tiny", [*base, "rollout.max_response_tokens=8192", *overrides])
    return Workload(config, spec, spec.as_critic() if config.algorithm.has_critic else None)


def cards(count, gib, host=None):
    return Hardware(count, gib * GIB, usual_card(gib * GIB), host_bytes=host and host * GIB)


@pytest.mark.parametrize("tied", [True, False])
def test_parameters_are_those_of_transformers_matrices(tmp_path, tied):
    model = plain_model(write_model(tmp_path, tie_word_embeddings=tied))
    expected = sum(p.numel() for p in model.parameters() if p.ndim == 2)
    assert parameters(read_spec(tmp_path, 1)) == expected


def test_a_cache_gives_way_to_full_packs_once_it_holds_responses_that_end_at_different_times():
    batch = "rollout={prompts_per_step: 32, samples_per_prompt: 8, max_response_tokens: 4096}"
    work = workload(batch, "data.max_prompt_tokens=320", "algorithm.prompts_per_update=16")
    plan = choose(work, cards(1, 79), [Layout()])
    assert plan.packings == [Packing(16384, "none")]
    assert not plan.setup.sleep
    assert plan.setup.kv_bytes > 256 * (160 + 1024) * 28 * 1024  # 28 KiB a token
    assert plan.gpu_load == pytest.approx(1, abs=1e-3)  # the cache takes all the rest


def held_by_a_rank(world, folder, **axes):
    with stack(world, folder, **axes) as s:
        models = s.load(), s.network(s.spec.as_critic(), {}, "none", load=False)
        stage = s.groups.pp.rank()
        return [
            (
                parameters(m.spec, s.groups.layout, stage),
                sum(p.numel() for _, p in m.parameters if p.ndim == 2 and len(p) > 1),
            )
            for m in models
        ]


def test_shards_are_those_that_megatron_builds(tmp_path):
    folder = write_model(
        tmp_path / "m", num_hidden_layers=5, vocab_size=100, tie_word_embeddings=True
    )
    case = held_by_a_rank, {"folder": folder, "tp": 2, "pp": 2}
    counts = [pair for rank in on_ranks(4, {"": case}, tmp_path)[""] for pair in rank]
    assert all(planned == built for planned, built in counts)
    assert len(set(counts)) == 3


def test_the_parts_by_hand():
    work, count = workload(), 28 * 1536 * (2 * 14 * 128 + 3 * 8960) + 151_936 * 1536
    setup = Setup(
        work, cards(4, 80), Layout(4), frozenset(["gradients", "reference"]), False, True, GIB
    )
    plan = Plan(setup, [Packing(16384, "full")])
    (phases,) = plan.gpu
    assert [phases[p]["weights"] / count for p in ("generate", "reference", "update")] == [4, 4, 2]
    assert [phases[p]["gradients"] / count for p in ("generate", "update")] == [0, 4]
    assert [phases[p]["KV cache"] for p in ("generate", "reshard", "update")] == [GIB, 0, 0]
    assert phases["update"]["optimizer"] == 12 * count / 4
    assert phases["update"]["activations"] > 28 * 1536 * 2 * 16384  # each layer's input
    assert plan.host["weights"] == 4 * 2 * count
    assert checkpoint_bytes(work) == 12 * count
    assert work.kv_held(1, 1) == 28_672 == 2 * work.kv_held(4, 1)  # there are only two KV heads


@settings(max_examples=25)
@given(
    st.sampled_from([QWEN_1_5B, QWEN_7B]),
    st.sampled_from([1, 2, 4, 6, 8, 16]),
    st.sampled_from([16, 24, 40, 80]),
    st.sampled_from([None, 64, 256]),
    st.sampled_from([512, 4096, 24576]),
    st.sampled_from(["grpo", "ppo"]),
)
def test_a_choice_survives_being_pasted_and_more_memory_never_hurts(
    spec, gpus, gib, host, tokens, name
):
    work = workload(f"rollout.max_response_tokens={tokens}", f"algorithm.name={name}", spec=spec)
    layouts = open_layouts(work, hardware := cards(gpus, gib, host), {})
    plan = choose(work, hardware, layouts)
    assert max(layout.tp for layout in layouts) <= 8
    assert plan.fits == leanest(work, hardware, layouts).fits
    if plan.fits:
        assert footprint.total(plan.peak[1]) <= 0.94 * gib * GIB
        assert plan.setup.kv_bytes >= work.kv_sequence(plan.setup.layout.engine_tp)
        pasted = replace(work, config=work.config.replace(memory=plan.memory_settings()))
        again = choose(pasted, hardware, [plan.setup.layout])
        assert again.fits and again.seconds == pytest.approx(plan.seconds)
        roomier = replace(hardware, gpu_bytes=2 * hardware.gpu_bytes, host_bytes=None)
        assert choose(work, roomier, layouts).seconds <= 1.01 * plan.seconds


def test_no_setting_tried_by_brute_force_beats_the_choice():
    work, hardware = workload("algorithm.name=ppo"), cards(4, 24)
    layouts = open_layouts(work, hardware, {})
    parts = ["gradients", "optimizer", "reference", "critic", "actor"]
    others = [
        Plan(
            Setup(work, hardware, layout, frozenset(parts[:n]), False, sleep, kv * GIB),
            [Packing(9216, mode)],
        )
        for layout, n, sleep, kv, mode in product(
            layouts, range(6), (False, True), (1, 4, 12), ("none", "selective", "full")
        )
    ]
    fitting = [plan.seconds for plan in others if plan.fits]
    assert 0 < len(fitting) < len(others)
    assert choose(work, hardware, layouts).seconds <= min(fitting)


def test_what_the_user_set_is_kept_and_stages_get_their_own_packs():
    stages = "rollout.max_response_tokens=[{tokens: 2048}, {tokens: 24576, from_step: 9}]"
    plan = choose(workload(stages, "memory.kv_cache_gib=3"), cards(1, 40), [Layout()])
    assert plan.fits and plan.setup.kv_bytes == 3 * GIB
    assert [p.recompute == "none" for p in plan.packings] == [True, False]
    assert plan.memory_settings()["recompute"] == "auto"


def test_the_batch_is_no_part_of_the_peak():
    fixed = [
        "memory={tokens_per_microbatch: 9216, kv_cache_gib: 8, recompute: none, offload: none}"
    ]
    plans = [
        choose(workload(*fixed, f"rollout.samples_per_prompt={n}"), cards(1, 80), [Layout()])
        for n in (8, 80)
    ]
    assert plans[0].gpu[0]["update"] == plans[1].gpu[0]["update"] == plans[1].peak[1]


def test_a_run_that_cannot_fit_is_refused_with_the_remedies_in_order():
    with pytest.raises(InputError) as caught:
        plan_on_gpus(workload("memory.recompute=none"), cards(2, 24), Layout(2))
    text = str(caught.value)
    assert "The update phase needs" in text and "largest part is activations" in text
    order = ["memory.recompute=auto", "parallel.", "4 GPUs", "change what is learned", "_tokens="]
    assert sorted(order, key=text.index) == order
    forced = workload("memory.recompute=none", "memory.check=false")
    assert not plan_on_gpus(forced, cards(2, 24), Layout(2)).fits


def test_advice_fits_when_it_is_followed():
    given = [
        "memory.recompute=none",
        "rollout.max_response_tokens=16000",
        "reward.overlong_tokens=9000",
    ]
    with pytest.raises(InputError) as caught:
        plan_on_gpus(workload(*given), cards(1, 24), Layout())
    lines = [line.strip() for line in str(caught.value).splitlines()]
    assert "GPUs, in the layout that `megarl plan" in str(caught.value)  # more DP would not help
    pasted = [shlex.split(line) for line in lines if re.match(r"(memory|rollout)\.", line)]
    assert len(pasted) == 2
    for change in pasted:
        assert plan_on_gpus(workload(*given, *change), cards(1, 24), Layout()).fits


def parts(phase, *overrides, ranks=1):
    work = workload("memory={tokens_per_microbatch: 16384, recompute: none}", *overrides)
    return choose(work, cards(ranks, 999), [Layout(ranks, engine_tp=ranks)]).gpu[0][phase]


def test_what_is_easily_left_out_is_counted():
    one = ["algorithm.name=ppo", "algorithm.prompts_per_update=1", "rollout.samples_per_prompt=1"]
    small, large = (parts("critic", *one, f"critic.prompts_per_update={n}") for n in (1, 16))
    assert large["activations"] / small["activations"] == pytest.approx(16384 / 9216)
    scores = 28 * 12 * 9216**2 * 4
    assert parts("update", "model.dtype=float32")["activations"] > scores
    engines = [
        parts("reshard", f"rollout.engine={e}", ranks=2)["weights"] for e in ("embedded", "vllm")
    ]
    assert engines[0] - engines[1] == parameters(QWEN_1_5B)  # half of two bytes each
    with pytest.raises(InputError, match=r"can't hold the longest sequence, which takes 0\.25"):
        parts("update", "memory.kv_cache_gib=0.1")


def test_a_small_host_is_named():
    with pytest.raises(
        InputError, match=r"(?s)host needs.*largest part is optimizer.*96 GiB of host"
    ):
        plan_on_gpus(workload(spec=QWEN_7B), cards(1, 80, host=64), Layout())


@pytest.mark.parametrize(
    ("cgroup", "files", "slurm", "mib"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 9 << 20}, {}, 9),
        ("0::/outside/path", {"memory.max": 7 << 20}, {}, 7),
        ("3:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": 5 << 20}, {}, 5),
        ("0::/", {"memory.max": 9 << 20}, {"MEM_PER_NODE": "4"}, 4),
        ("0::/", {}, {"MEM_PER_CPU": "2", "CPUS_ON_NODE": "3"}, 6),
        ("0::/", {"memory.max": 9 << 20}, {"MEM_PER_NODE": "0"}, 9),
    ],
)
def test_the_host_limit_is_the_containers_or_the_jobs(
    tmp_path, monkeypatch, cgroup, files, slurm, mib
):
    paths = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, content in paths.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert host_limit(tmp_path) == mib << 20


def test_cards_are_known_by_their_devices_names():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA H200",
        "NVIDIA A40",
        "NVIDIA L40S",
    ]
    assert [find_card(name).tflops for name in names] == [989, 756, 989, 150, 362]
    assert find_card("NVIDIA RTX A4000") is None


def test_the_command_needs_a_config_file_alone_and_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(QWEN_7B.engine_config() | {"max_position_embeddings": 9999})
    )
    plan = ["plan", "large_groups", f"model.path={tmp_path}/config.json", "--gpus=4"]
    done = python("-X", "importtime", "-m", "megarl", *plan, "--gpu-memory=40")
    assert done.returncode == 0, done.stderr[-2000:]
    assert " torch" not in done.stderr and "transformers" not in done.stderr
    pasted = shlex.split(done.stdout.splitlines()[-1])
    first, again = (
        json.loads(megarl(*plan, *more, "--gpu-memory=40", "--json").stdout)
        for more in ([], pasted)
    )
    assert first == again
    megarl(*plan, *pasted, f"--gpu-memory={39.39 / USABLE}")  # what an A100 really has
    assert first["fits"] and 30 < first["gpu_peak_gib"] < 40 and first["host_peak_gib"] > 0
    assert "Nothing fits" in megarl(*plan, "--gpu-memory=8", status=1).stdout
    assert "parallel.tp=3" in megarl(*plan, "--gpu-memory=40", "parallel.tp=3", status=2).stderr
    without_fp8 = megarl(*plan, "--gpu-memory=80", "--gpu=A100", "rollout.fp8=true", status=2)
    assert "rollout.fp8 needs a GPU with FP8" in without_fp8.stderr


@pytest.mark.parametrize(("key", "axis"), [("model.fp8", "tp"), ("rollout.fp8", "engine_tp")])
def test_with_fp8_no_layout_cuts_a_matrix_that_its_kernels_refuse(key, axis):
    spec = replace(QWEN_7B, ffn=16 * 2 * 591)
    for setting, sizes in (("false", {1, 2, 4}), ("true", {1, 2})):
        layouts = open_layouts(workload(f"{key}={setting}", spec=spec), cards(8, 80), {})
        assert {getattr(layout, axis) for layout in layouts} == sizes


R1, SEVEN = "DeepSeek-R1-Distill-Qwen-1.5B", "Qwen2.5-7B"


@pytest.mark.parametrize(
    ("script", "model", "gpus", "gib", "keys"),
    [
        *(
            ("deepscaler.sh", R1, 8, 40, f"data.max_response_length={n}")
            for n in (8192, 16384, 24576)
        ),
        *(
            (
                "large_groups.txt",
                SEVEN,
                4,
                gib,
                f"actor_rollout_ref.rollout.n={n} algorithm.adv_estimator={name}",
            )
            for gib, n, name in product((40, 80), (64, 128), ("grpo", "gae"))
        ),
        ("code_r1.sh", SEVEN, 8, 80, ""),
        ("qwen32b", "Qwen2.5-32B", 64, 80, ""),
    ],
)
def test_the_commands_that_ran_out_of_memory_fit(shared_data, script, model, gpus, gib, keys):
    path, folder = shared_data.parent / "commands" / script, shared_data / "model_configs" / model
    if "." in script and not path.exists():
        pytest.skip("needs the users' commands beside the test data")
    models = [f"model.path={folder}", f"critic.path={folder}"]
    models += [f"actor_rollout_ref.model.path={folder}"] * ("." in script)
    sizes = [f"--gpus={gpus}", f"--gpu-memory={gib}", "--host-memory=512", "--json"]
    found = megarl("plan", path if "." in script else script, *sizes, *models, *keys.split())
    assert json.loads(found.stdout)["gpu_peak_gib"] < gib


def test_a_missing_critic_is_named_as_the_critic(tmp_path):
    config = load_config("tiny", ["algorithm.name=ppo", f"critic.path={tmp_path}"])
    with pytest.raises(InputError, match=r"^critic\.path: /.* has no config\.json"):
        read_workload(config)
