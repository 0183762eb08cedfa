"""What a resume notices, and which changes end the search for the best checkpoint."""

import json
import os
import shutil
from pathlib import Path

import pytest

from megarl.checkpoint.disk import write_file
from megarl.checkpoint.manifest import write_manifest
from tests.support.processes import megarl, read_jsonl
from tests.support.runs import saved, train, write_inputs, write_reward, write_rows

SETTINGS = [
    "data.val=val.jsonl",
    "algorithm.kl={coef: 0.1, target: 1e-9, horizon: 16}",
    "run={eval_every: 1, keep_checkpoints: 1, steps: 3}",
    "optimizer.schedule=constant",
]
# A file counts the validations, so that the score goes on falling in a later command.
FALLING = """
    from scale import SCALE
    with open("validations", "a") as file:
        file.write("." * validating)
        return SCALE / file.tell() if validating else score
"""


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory):
    """A run of two steps, of which the first validated best."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("stopped"))
        write_inputs(FALLING)
        Path("scale.py").write_text("SCALE = 1\n")
        train(*SETTINGS, "run.steps=2")
        assert saved() == ["step_1", "step_2"]
        return Path.cwd()


@pytest.fixture(autouse=True)
def _moved(_stopped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(_stopped, tmp_path / "elsewhere"))


def warnings(done):
    """But for that of the longer run."""
    lines = done.stderr.splitlines()
    return [line for line in lines if line.startswith("warning") and "run.steps was" not in line]


def best_step():
    return int(megarl("export", "run", "best", "--best").stdout.split()[1])


def forget(checkpoint, *keys):
    """Makes a checkpoint as a release would that had none of these fields."""
    state = json.loads((checkpoint / "state.json").read_text())
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    for *parents, last in keys:
        node = state
        for name in parents:
            node = node[name]
        del node[last]
    entry = write_file(checkpoint / "state.json", [json.dumps(state).encode()])
    files = manifest["files"] | {"state.json": entry}
    write_manifest(checkpoint, manifest["step"], manifest["score"], manifest["roles"], files)


def test_harmless_changes_keep_the_best_and_get_no_warning():
    os.rename("val.jsonl", "test.jsonl")
    os.rename("train.jsonl", "prompts.jsonl")
    harmless = ["data={train: prompts.jsonl, val: test.jsonl}", "reward.workers=1"]
    done = train(*SETTINGS, *harmless, "eval={before_training: true, keep_samples: true}")
    assert warnings(done) == []
    assert saved() == ["step_1", "step_3"]
    assert best_step() == 1


def test_fields_that_a_checkpoint_lacks_have_their_defaults():
    for checkpoint in Path("run/checkpoints").iterdir():
        forget(
            checkpoint,
            ("identity", "model", "qkv_bias"),
            ("identity", "model", "rope", "scaling"),
            ("config", "algorithm", "kl", "placement"),
            ("config", "eval", "top_p"),
            ("config", "critic"),
            ("measure", 2, "top_p"),
            ("trainer", "healthy_gaps"),
            ("trainer", "skipped", "actor"),
        )
    assert warnings(train(*SETTINGS)) == []
    assert saved() == ["step_1", "step_3"]
    # The first step has no KL, so the weight falls by 20% of 8/16, and then rises by as much.
    assert read_jsonl("run/metrics.jsonl")[-1]["actor/kl_coef"] == pytest.approx(0.1 * 0.9 * 1.1)


def test_a_setting_that_a_checkpoint_lacks_is_compared_with_its_default():
    forget(Path("run/checkpoints/step_2"), ("config", "algorithm", "kl", "estimator"))
    done = train(*SETTINGS, "algorithm.kl.estimator=k2")
    assert 'algorithm.kl.estimator was "k3" and is "k2"' in done.stderr
    assert read_jsonl("run/metrics.jsonl")[-1]["actor/kl_coef"] == pytest.approx(0.1 * 0.9 * 1.1)


def test_a_changed_kl_setting_starts_its_weight_afresh():
    assert "its weight is 0.1 again" in train(*SETTINGS, "algorithm.kl.horizon=32").stderr
    assert read_jsonl("run/metrics.jsonl")[-1]["actor/kl_coef"] == 0.1


def test_changed_rows_are_noticed_wherever_they_are():
    rows = Path("train.jsonl").read_text().splitlines()
    rows[-1] = json.dumps(json.loads(rows[-1]) | {"extra_info": {"level": 2}})
    Path("train.jsonl").write_text("\n".join(rows))
    (warning,) = warnings(train(*SETTINGS))
    assert "the rows of data.train differ" in warning
    assert best_step() == 1


@pytest.mark.parametrize(
    ("change", "setting", "told"),
    [
        (lambda: write_rows("val.jsonl", [78], "held_out"), "run.seed=0", "data.val differ"),
        (lambda: Path("scale.py").write_text("SCALE = 0.10\n"), "run.seed=0", "scale.py has been"),
        (lambda: write_reward("return 0", "other.py"), "reward.function=other.py", "other.py"),
        (lambda: None, "eval.samples_per_prompt=2", "no longer counts"),
    ],
    ids=["rows", "imported file", "reward", "sampling"],
)
def test_another_measure_starts_a_new_search_for_the_best(change, setting, told):
    change()
    done = train(*SETTINGS, setting, "run.keep_checkpoints=9")
    assert told in done.stderr
    assert "no longer counts" in done.stderr
    assert best_step() == 3  # whose score is no higher than the first step's


def test_a_validation_that_is_no_number_is_never_the_best():
    write_reward(
        "return {'score': 9, 'acc': [math.nan, 0.8, 0.3][step - 1]} if validating else score"
    )
    done = train(*SETTINGS, "run.resume=false")
    assert "returned nan for acc on" in done.stderr
    assert "step 1 can't be the best" in done.stderr
    assert saved() == ["step_2", "step_3"]
    assert best_step() == 2
