import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megarl.config.dialects.ledger import Ledger
from megarl.config.load import dump_config, flatten, load_config, parse_override, validate
from megarl.errors import InputError


def from_recipe(folder, key, text):
    lines = [f"{'  ' * depth}{name}:" for depth, name in enumerate(key.split("."))]
    path = folder / "a.yaml"
    path.write_text("extends: tiny\n" + "\n".join(lines) + f" {text}\n")
    return load_config(str(path))


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("run.steps", "0250", 250),
        ("run.seed", "017", 17),
        ("run.seed", "089", 89),
        ("run.seed", "0x1f", 31),
        ("run.steps", "1_000", 1000),
        ("run.profile", "[010, 020]", [10, 20]),
        ("optimizer.lr", "3e-7", 0.0000003),
        ("optimizer.grad_clip", "010", 10.0),
        ("data.shuffle", "off", False),
        ("run.resume", "no", False),
        ("run.name", "no", "no"),
        ("run.name", "1.10", "1.10"),
        ("run.name", "12:30", "12:30"),
        ("run.dir", "2025-03-01", "2025-03-01"),
        ("run.dir", "null", None),
        ("data.answer_key", "On", "On"),
        ("data.train", "[007, no, 2025-03-01]", ["007", "no", "2025-03-01"]),
        ("rollout.vllm.limit", "1:30", "1:30"),
        ("rollout.vllm.since", "2025-02-30", "2025-02-30"),
        ("rollout.vllm.sign", "=", "="),
        ("rollout.vllm.on", "no", False),
        ("rollout.vllm.form", r'"\\boxed{}\nNext"', "\\boxed{}\nNext"),
        ("rollout.vllm.form", r"'\boxed{}'", "\\boxed{}"),
        ("rollout.vllm.face", r'"\ud83d\ude00"', "\N{GRINNING FACE}"),
    ],
)
def test_a_value_means_the_same_in_a_recipe_and_an_override(tmp_path, key, text, expected):
    for config in (from_recipe(tmp_path, key, text), load_config("tiny", [f"{key}={text}"])):
        value = flatten(config.model_dump())[key]
        assert value == expected
        assert type(value) is type(expected)


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("run.stall_minutes", "1:30", "run.stall_minutes is '1:30', but must be a valid number"),
        ("run.stall_minutes", "1:30.5", "must be a valid number"),
        ("rollout.vllm.form", r'"Use \boxed{}"', r"Write \\boxed, or use single quotes"),
        ("rollout.vllm.form", r'"2 \times 3"', r"Write \\times"),
        ("rollout.vllm.face", r'"\ud83d"', "half a character"),
        ("rollout.nothing_like_any_other_setting", "1", "rollout has engine, tp,"),
    ],
)
def test_a_value_with_two_readings_is_refused(tmp_path, key, text, message):
    with pytest.raises(InputError) as in_recipe:
        from_recipe(tmp_path, key, text)
    with pytest.raises(InputError) as in_override:
        load_config("tiny", [f"{key}={text}"])
    assert message in str(in_recipe.value)
    assert message in str(in_override.value)


def test_an_anchor_is_text_in_one_place_and_a_number_in_another():
    values = parse_override("run={name: &seed 042, seed: *seed}")
    assert values == {"run": {"name": "042", "seed": 42}}


def test_verl_values_have_no_octals_dates_or_base_60():
    ledger = Ledger(["steps=0250", "name=no", "day=2025-03-01", "times=[1:30,010]"])
    assert [ledger.get(key) for key in ledger.given] == [250, "no", "2025-03-01", ["1:30", 10]]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.text("0189:-_.exno\\\b\t\n", max_size=6))
@example("089")
@example("1e5")
@example("off")
@example("a:\xa0b")
@example("2025-03-01")
@example("\boxed \times")
def test_a_saved_config_reads_back_here_and_in_plain_yaml(tmp_path_factory, text):
    values = {"model": {"path": text}, "rollout": {"vllm": {text: text, "small": 1e-7}}}
    config = validate(values)
    path = tmp_path_factory.getbasetemp() / "saved.yaml"
    path.write_text(dump_config(config))
    assert load_config(str(path)) == config
    assert yaml.safe_load(path.read_text())["rollout"]["vllm"] == values["rollout"]["vllm"]
