"""Teachers and reward models, through the commands."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from megarl.builtin.tiny_model import tiny_model
from megarl.checkpoint.measure import describe, same_measure
from megarl.cluster.layout import Layout
from megarl.config.load import load_config
from megarl.data.sample_files import write_records
from megarl.errors import InputError
from megarl.memory import footprint
from megarl.memory.hardware import GIB, Hardware, usual_card
from megarl.memory.startup import plan_on_gpus
from megarl.memory.workload import Workload
from megarl.models.classifier import Classifier
from megarl.preparation import prepare
from tests.support.classifiers import plain_logits, write_classifier
from tests.support.models import QWEN_1_5B, write_model
from tests.support.processes import ROOT, megarl, read_jsonl
from tests.support.runs import write_rows

pytestmark = pytest.mark.usefixtures("world")
DISTILL = ["algorithm.name=distill", "teacher.path=wide"]
SHORT = ["run={dir: run, steps: 2, keep_samples: true}", "rollout.prompts_per_step=4"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_teacher(name="wide", vocab_size=24, seed=0):
    """With the tiny model's tokenizer, whose 15 ids it pads."""
    folder = write_model(
        Path(name), seed, model_type="qwen2", hidden_size=80, vocab_size=vocab_size
    )
    shutil.copy(tiny_model() / "tokenizer.model", folder)
    return folder


def job(*overrides):
    return prepare(load_config("tiny", list(overrides)), 1)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.name=distill"], "Set teacher.path"),
        ([*DISTILL, "algorithm.loss=gspo"], "Set algorithm.loss=auto"),
        ([*DISTILL, "algorithm.kl={coef: 1, estimator: exact}"], "takes one"),
        ([*DISTILL, "teacher.loss=k1"], "doesn't depend on the teacher"),
        (["teacher.path=missing"], "teacher.path: missing is neither"),
        (["teacher.by_source.pairty=builtin:tiny"], "No teacher .* 'parity'.*pairty"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        job(*overrides)


@pytest.mark.parametrize("setting", ["teacher.loss=k3", "reward.model.label=1"])
def test_the_settings_of_a_model_that_is_not_named_are_noted(setting):
    (note,) = job(setting).notes
    assert f"since {setting.rpartition('.')[0]}.path is not set" in note


def test_rows_without_answers_serve_distillation_but_no_evaluation():
    Path("bare.jsonl").write_text('{"prompt": "12"}')
    settings = [*DISTILL, "teacher.path=builtin:tiny", "data={train: bare.jsonl, val: bare.jsonl}"]
    assert not job(*settings).notes
    assert "No row of data.val has a reward" in megarl("eval", "tiny", *settings, status=2).stderr


def test_a_held_out_kl_competes_only_with_those_to_the_same_teacher():
    def state(*overrides):
        config = load_config("tiny", [*DISTILL, *overrides])
        return {"config": config.model_dump(mode="json"), "measure": describe(config, "rows", {})}

    assert same_measure(state(), state("teacher.coef=2"))
    assert not same_measure(state(), state("teacher.path=other"))


def test_only_the_padding_of_a_vocabulary_may_differ():
    folder = write_teacher()
    assert any("pads its vocabulary to 24 ids" in note for note in job(*DISTILL).notes)
    write_teacher("short", vocab_size=14)
    with pytest.raises(InputError, match=r"by_source.parity: .* id 14 .* unused for the teacher"):
        job("teacher.by_source.parity=short")
    shutil.copy(write_classifier(Path("other")) / "tokenizer.json", folder)
    with pytest.raises(InputError, match=r"teacher.path: its tokenizer differs .* id 0 is '<unk>'"):
        job(*DISTILL)


@pytest.mark.slow
def test_a_resume_notices_a_teacher_that_was_overwritten():
    write_teacher()
    settings = [*DISTILL, *SHORT, "data.val=[]"]
    megarl("train", "tiny", *settings)
    assert "other weights" not in megarl("train", "tiny", *settings, "run.steps=3").stderr
    write_teacher(seed=1)
    assert "wide has other weights" in megarl("train", "tiny", *settings, "run.steps=4").stderr


@pytest.mark.slow
def test_distillation_needs_no_reward_and_is_replayed_and_reported():
    write_teacher()
    write_rows("a.jsonl", range(10, 14), "a")
    write_rows("b.jsonl", range(20, 24), "b")
    data = "data={train: [a.jsonl, b.jsonl], val: [a.jsonl, b.jsonl]}"
    settings = [*DISTILL, *SHORT, data, "teacher.by_source.b=builtin:tiny-moe"]
    megarl("train", "tiny", *settings, "memory.offload=all")
    before, *steps = read_jsonl("run/metrics.jsonl")
    assert steps[-1]["val/teacher_kl"] < before["val/teacher_kl"]
    assert not [tag for tag in steps[-1] if "score" in tag or "val-core" in tag or "pg_" in tag]

    megarl("train", "tiny", *settings, "rollout.replay=run", "run.dir=again", "data.val=[]")
    losses = [step["teacher/loss"] for step in read_jsonl("again/metrics.jsonl")[-2:]]
    assert losses == pytest.approx([step["teacher/loss"] for step in steps], rel=1e-4)
    megarl("report", "run")
    assert "Held-out KL to the teacher" in Path("run/report.html").read_text()


def write_steps(*sources):
    """A replay with one step for each source."""
    line = {"prompt_ids": [1, 5], "response_ids": [6], "logprobs": [-1], "versions": [0, 0]}
    line |= {"reward": 0, "group": 0, "finish": "stop"}
    for step, source in enumerate(sources, 1):
        write_records(Path(f"kept/step_{step}.jsonl"), [line | {"data_source": source}])


def test_each_rank_finds_teachers_for_its_own_share_of_a_replay(monkeypatch):
    write_steps("a", "b")
    settings = ["rollout.replay=kept", "run.steps=2", "data.val=[]"]
    settings += ["teacher.by_source.a=builtin:tiny"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(InputError, match="No teacher is named for the data_source 'b'"):
        job(*settings)
    monkeypatch.setenv("RANK", "0")
    Path("kept/step_2.jsonl").write_text("unread")
    job(*settings)


@pytest.mark.slow
def test_a_teacher_is_called_idle_only_if_no_rank_has_its_source():
    write_steps("a", "b")
    teachers = "teacher.by_source={a: builtin:tiny, b: builtin:tiny, c: builtin:tiny}"
    settings = [*SHORT, "rollout.replay=kept", "data.val=[]", teachers]
    notes = megarl("train", "tiny", *settings, ranks=2).stderr
    assert re.findall(r"teacher.by_source names '(\w)'", notes) == ["c"]


def test_a_run_trains_on_a_reward_model_weighted_with_a_function():
    folder = write_classifier(Path("classifier"))
    Path("length.py").write_text("def length(solution_str): return len(solution_str)")
    both = "[{function: builtin:reward_model, weight: 2}, length.py:length]"
    reward = [f"reward.model.path={folder}", f"reward.function={both}"]
    megarl("train", "tiny", *SHORT, *reward, "memory.offload=all", "data.val=[]")
    samples = read_jsonl("run/samples/step_2.jsonl")
    pairs = [(sample["prompt"].removeprefix("<s>"), sample["response"]) for sample in samples]
    logits = plain_logits(folder, pairs)[:, 0].tolist()
    expected = [2 * x + len(text) for x, (_, text) in zip(logits, pairs, strict=True)]
    assert [sample["reward"] for sample in samples] == pytest.approx(expected, abs=1e-4)


def forget_the_teachers_temperature():
    from megarl.kernels.head import Head

    right = Head._forward
    Head._forward = lambda self, *arguments, **options: right(
        replace(self, reference_temperature=2.0), *arguments, **options
    )


@pytest.mark.slow
def test_verify_checks_both():
    write_teacher()
    settings = [*DISTILL, f"reward.model.path={write_classifier(Path('classifier'))}", "--json"]

    def verdicts(done):
        return {check["name"]: check["ok"] for check in json.loads(done.stdout)["checks"]}

    sound = verdicts(megarl("verify", "tiny", *settings))
    assert sound["teacher KL"] and sound["reward model"]
    faulty = megarl("verify", "tiny", *settings, status=1, before=forget_the_teachers_temperature)
    assert not verdicts(faulty)["teacher KL"]


@pytest.mark.slow
def test_the_example_learns_from_its_teacher():
    shutil.copy(ROOT / "examples/distill/student.yaml", ".")
    megarl("train", "tiny", "run={dir: runs/teacher, steps: 1}", "data.val=[]")
    megarl("train", "student.yaml", "run.steps=3")
    first, *_, last = read_jsonl("runs/student/metrics.jsonl")
    assert last["val/teacher_kl"] < first["val/teacher_kl"]
    assert "val-core/parity/acc/mean@1" in last  # rows with a built-in reward are still scored


def planned_weights(*overrides, **models):
    """In each phase, as copies of the actor's."""
    work = Workload(load_config("tiny", list(overrides)), QWEN_1_5B, **models)
    plan = plan_on_gpus(work, Hardware(1, 80 * GIB, usual_card(80 * GIB)), Layout())
    actor = 2 * footprint.parameters(QWEN_1_5B)
    return {phase: round(parts["weights"] / actor, 2) for phase, parts in plan.gpu[0].items()}


def test_the_plan_has_each_model_where_it_is_needed():
    awake = "memory.engine_sleep=false"  # so the engine's copy is always there
    taught = [awake, "teacher={path: a, by_source: {x: b}}", "memory.offload=teacher"]
    exact = planned_weights(*taught, teachers=(QWEN_1_5B, QWEN_1_5B))
    assert (exact["generate"], exact["update"]) == (2, 4)
    sampled = planned_weights(*taught, "teacher.loss=k3", teachers=(QWEN_1_5B, QWEN_1_5B))
    assert (sampled["generate"], sampled["teacher"], sampled["update"]) == (2, 3, 2)

    half = Classifier(Path(), 0, int(footprint.parameters(QWEN_1_5B) / 2), 1000)
    for offload, in_update in {"reward_model": 2, "none": 2.5}.items():
        scored = planned_weights(awake, f"memory.offload={offload}", reward_model=half)
        assert (scored["generate"], scored["update"]) == (2.5, in_update)
