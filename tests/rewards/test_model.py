"""A reward model's scores are transformers' own."""

import json
from dataclasses import replace

import pytest
import torch

from megarl.config import reward_model as settings
from megarl.config.load import load_config
from megarl.data.row import Row
from megarl.errors import InputError
from megarl.models.classifier import find_classifier
from megarl.rewards.response import Response
from megarl.rollout import reward_model
from tests.support.classifiers import plain_logits, write_classifier
from tests.support.models import write_model

PAIRS = [("12", "even"), ("7", "odd odd 7 1234567"), ("100", ""), ("55", "odd"), ("9", "3 even")]
RESPONSES = [Response(Row(prompt, "", None, {}, "a row"), text) for prompt, text in PAIRS]
MOODS = {"id2label": {0: "sad", 1: "glad", 2: "calm"}, "num_labels": 3}


def load(folder, max_tokens=None, offloaded=False, **given):
    classifier = find_classifier(settings.RewardModel(path=str(folder), **given))
    cpu = torch.device("cpu")
    return reward_model.RewardModel(classifier, max_tokens, torch.float32, cpu, offloaded)


def values(scores):
    return [score.value for score in scores]


@pytest.mark.parametrize(
    ("fields", "label", "column"),
    [
        ({}, None, 0),
        ({"pad_token_id": None}, None, 0),
        ({"pad_token_id": -1}, None, 0),
        ({"pad_token_id": 3, **MOODS}, -1, 2),  # the template's last token pads too
        ({"model_type": "bert", "template": None, **MOODS}, "glad", 1),
    ],
)
def test_batches_score_as_transformers_does_alone(tmp_path, monkeypatch, fields, label, column):
    monkeypatch.setattr(reward_model, "BATCH_TOKENS", 50)
    expected = plain_logits(write_classifier(tmp_path, **fields), PAIRS)[:, column]
    assert expected.std() > 0.05
    model = load(tmp_path, offloaded=True, label=label)
    for _ in range(2):
        assert values(model(RESPONSES)) == pytest.approx(expected.tolist(), abs=1e-4)
        model.park()


def test_a_long_conversation_loses_its_start_and_is_counted(tmp_path):
    expected = plain_logits(write_classifier(tmp_path), PAIRS, last_tokens=12)[:, 0]
    scores = load(tmp_path, max_tokens=12)(RESPONSES)
    assert values(scores) == pytest.approx(expected.tolist(), abs=1e-4)
    assert [score.extras["truncated"] for score in scores] == [0, 1, 0, 0, 0]


def test_roberta_has_fewer_positions_than_its_config_says(tmp_path):
    write_classifier(tmp_path, "roberta", max_position_embeddings=13)
    expected = plain_logits(tmp_path, PAIRS, last_tokens=12)[:, 0]
    assert values(load(tmp_path)(RESPONSES)) == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_limit_that_leaves_no_text_is_refused(tmp_path):
    write_classifier(tmp_path, "bert", template=None)
    with pytest.raises(InputError, match=r"adds 3 tokens .* reward.model.max_tokens=3"):
        find_classifier(settings.RewardModel(path=str(tmp_path), max_tokens=3))


def test_a_conversation_that_the_template_refuses_fails_alone(tmp_path):
    with_tool = replace(RESPONSES[0], messages=[{"role": "tool", "content": "4"}])
    failed, scored = load(write_classifier(tmp_path))([with_tool, RESPONSES[0]])
    assert (failed.status, scored.status) == ("error", "ok")
    assert "no tools" in failed.detail


def test_what_is_no_reward_model_is_refused(tmp_path):
    language_model = write_model(tmp_path / "llama")
    with pytest.raises(InputError, match=r"reward.model.path: .* LlamaForSequenceClassification"):
        load(language_model)

    moods = write_classifier(tmp_path / "moods", **MOODS)
    for label in (None, 3, "gald"):
        with pytest.raises(InputError, match=r"sad, glad, calm.* reward.model.label"):
            load(moods, label=label)

    config = json.loads((moods / "config.json").read_text()) | {"num_hidden_layers": 3}
    (moods / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"its files lack model.layers.2"):
        load(moods, label=0)

    for file in moods.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="tokenizer"):
        load(moods, label=0)


def test_damaged_files_are_refused(tmp_path):
    path = write_classifier(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    for size, message in (("8", "intermediate_size"), (8, r"down_proj.weight has shape \(32, 48")):
        path.write_text(json.dumps(config | {"intermediate_size": size}))
        with pytest.raises(InputError, match=message):
            load(tmp_path)

    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(InputError, match=r"reward.model.path: .*safetensors can't be read"):
        find_classifier(settings.RewardModel(path=str(tmp_path)))


def test_the_settings_must_agree():
    alone = load_config("tiny", ["reward.model.path=m"]).reward
    assert [part.reference for part in alone.parts_for("any")] == ["builtin:reward_model"]
    with pytest.raises(InputError, match=r"needs reward.model.path"):
        load_config("tiny", ["reward.function=builtin:reward_model"])
    with pytest.raises(InputError, match="no reward is builtin:reward_model"):
        load_config("tiny", ["reward.model.path=m", "reward.function=builtin:math"])
