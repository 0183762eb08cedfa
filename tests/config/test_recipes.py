"""The bundled recipes keep the published settings."""

import pytest

from megarl.config.dialects import translate_file
from megarl.config.load import load_config


def test_deepscaler_grows_in_three_stages_that_each_start_afresh():
    stages = load_config("deepscaler").rollout.stages
    assert [(s.tokens, s.from_step, s.samples_per_prompt) for s in stages] == [
        (8192, None, 8),
        (16384, 1041, 16),
        (24576, 1521, 16),
    ]
    assert all(stage.reset_reference and stage.reset_optimizer for stage in stages[1:])


def test_only_the_ppo_recipes_have_a_critic():
    names = ["gsm8k_grpo", "gsm8k_ppo", "deepscaler", "code_r1", "dapo", "large_groups"]
    assert [n for n in names if load_config(n).algorithm.has_critic] == ["gsm8k_ppo", "code_r1"]


@pytest.mark.parametrize(
    ("file", "extra"),
    [
        ("deepscaler.sh", []),
        ("code_r1.sh", []),
        ("large_groups.txt", ["algorithm.adv_estimator=grpo"]),
    ],
)
def test_a_recipe_has_the_maths_of_the_command_behind_it(file, extra, shared_data):
    if not (path := shared_data.parent / "commands" / file).exists():
        pytest.skip("needs the users' commands")
    theirs = translate_file(path, {"GPUS_PER_NODE": "8", "MODEL_PATH": "m"}, extra).config()
    ours = load_config(path.stem, ["algorithm.loss=ppo", "algorithm.routing_replay=none"])
    assert (ours.algorithm, ours.optimizer) == (theirs.algorithm, theirs.optimizer)
    assert ours.critic.optimizer == theirs.critic.optimizer
    assert ours.rollout.stages[0] == theirs.rollout.stages[0]
    for name in ("prompts_per_step", "temperature"):
        assert getattr(ours.rollout, name) == getattr(theirs.rollout, name)
