import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.load import bundled_recipes, dump_config, keys, load_config
from megarl.errors import InputError


def test_every_key_has_a_description():
    found = dict(keys())
    assert "algorithm.kl.coef" in found
    assert [key for key, field in found.items() if not field.description] == []


@pytest.mark.parametrize("name", bundled_recipes())
def test_a_bundled_recipe_loads_and_survives_a_dump(name, tmp_path):
    config = load_config(name)
    (tmp_path / "again.yaml").write_text(dump_config(config))
    assert load_config(str(tmp_path / "again.yaml")) == config


def test_recipes_extend_each_other_and_later_settings_win(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.yaml").write_text("extends: tiny\nalgorithm: {kl: {coef: 1e-3}}\n")
    (tmp_path / "b.yaml").write_bytes(
        b"\xef\xbb\xbfextends: base/a.yaml\r\nalgorithm:\r\n  kl: {estimator: k2}\r\nmemory:\r\n"
    )
    config = load_config(str(tmp_path / "b.yaml"), ["optimizer.lr=1", "optimizer.lr=1e-6"])
    assert config.model.path == "builtin:tiny"
    assert (config.algorithm.kl.coef, config.algorithm.kl.estimator) == (0.001, "k2")
    assert config.optimizer.lr == 0.000001


@given(st.sampled_from(["1e-6", "007", "yes", "a: b", "{x}", "é ü", "12:30", "#1", "a=b"]))
def test_a_path_stays_as_typed(tmp_path_factory, text):
    config = load_config("tiny", [f"run.dir={text}", f"data.train={text}"])
    assert (config.run.dir, config.data.train) == (text, [text])
    (path := tmp_path_factory.mktemp("recipe") / "a.yaml").write_text(dump_config(config))
    assert load_config(str(path)) == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "Did you mean optimizer.lr?"),
        ("optimiser.lr=1", "Did you mean optimizer.lr?"),
        ("rollout.temp=1", "Did you mean rollout.temperature?"),
        ("rollout.seed=1", "Did you mean run.seed?"),
        ("algorithm.kl.coeff=1", "Did you mean algorithm.kl.coef?"),
        ("optimizer.lr", "Write section.key=value"),
        ("optimizer=3", "optimizer is a section"),
        ("optimizer.lr=fast", "optimizer.lr is 'fast', but must be a valid number"),
        ("optimizer.lr=.nan", "optimizer.lr is nan"),
        ("run.steps=2.5", "must be a valid integer"),
        ("run.steps=true", "must be a valid integer"),
        ("rollout.temperature=0", "greater than 0"),
        ("memory.tokens_per_microbatch=big", "'auto' or a valid integer"),
        ("data.train=[a", "Check its brackets"),
        ("run.profile=[0]", "run.profile is 0"),
        ("parallel.vpp=2", "set parallel.pp above 1"),
        ("rollout={gpus: 3, tp: 2}", "must be a multiple of rollout.tp"),
    ],
)
def test_a_bad_override_names_its_cause(override, message):
    with pytest.raises(InputError) as error:
        load_config("tiny", [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: a.yaml", "extends itself"),
        ("extends: tinny", "Did you mean tiny?"),
        ("run:\n  seed: 1\n  seed: 2", "line 3: seed is set twice"),
        (
            "run:\n\tseed: 1",
            "line 2: found character '\\t' that cannot start any token. Use spaces",
        ),
        ("run:\n  seed:\xa01", "line 2: there is a no-break space"),
        ("- a", "must hold sections"),
        ("", "model.path is required"),
        ("extends: tiny\nrun.seed: 1", "nest the key under its section"),
        ("model: !!python/object/apply:os.getcwd []", "line 1"),
    ],
)
def test_a_bad_recipe_names_its_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError) as error:
        load_config(str(tmp_path / "a.yaml"))
    assert message in str(error.value)


def test_a_new_algorithm_over_a_saved_config_brings_its_own_defaults(tmp_path):
    saved = load_config("tiny", ["algorithm.name=gspo", "algorithm.clip_low=0.1"])
    (path := tmp_path / "config.yaml").write_text(dump_config(saved))
    again = load_config(str(path), ["algorithm.name=dapo"]).algorithm
    assert (again.clip_low, again.clip_high, again.loss_aggregation) == (0.1, 0.28, "token_mean")
    assert (again.loss_name, again.dynamic_sampling.metric) == ("ppo", "score")


@pytest.mark.parametrize(
    ("saved", "added", "level"),
    [
        ([], ["rollout.max_staleness=2"], "token"),
        ([], ["algorithm.importance.level=none", "rollout.max_staleness=2"], "none"),
        (["algorithm.importance.level=sequence"], ["rollout.max_staleness=2"], "sequence"),
        (["rollout.max_staleness=1", "algorithm.importance.level=none"], [], "none"),
    ],
)
def test_staleness_over_a_saved_config_is_corrected_unless_refused(tmp_path, saved, added, level):
    (path := tmp_path / "config.yaml").write_text(dump_config(load_config("tiny", saved)))
    assert load_config(str(path), added).algorithm.importance.level == level


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algorithm={name: dapo, dynamic_sampling: {prompts_per_round: 1}}", "draw 10 prompts"),
        ("rollout.vllm.max_num_seqs=null", "max_num_seqs is None, but must be 1 or more"),
    ],
)
def test_sizes_that_could_never_work(override, message):
    with pytest.raises(InputError, match=message):
        load_config("tiny", [override])
