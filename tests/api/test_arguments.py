"""What the API refuses before it starts a process, and what it makes of its arguments."""

import argparse
import functools
import re
import threading
from fractions import Fraction
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import megarl
from megarl import events
from megarl.api.call import Call
from megarl.api.fingerprint import fingerprint
from megarl.api.pickling import store_rows
from megarl.config import objects
from megarl.config.data import Data
from megarl.config.load import load_config
from megarl.inputs import open_files
from tests.support.processes import python

LOCK = threading.Lock()


class Misspelt:
    def on_steps(self, event): ...


class Deaf:
    def on_step(self): ...


class Waiting:
    async def on_step(self, event): ...


class Needy:
    def __init__(self, limit): ...

    def on_step(self, event): ...


def _holding(value):
    return lambda solution_str: value


@pytest.mark.parametrize(
    ("arguments", "keywords", "told"),
    [
        (["tinny"], {}, "Did you mean tiny"),
        ([None], {}, "must be a YAML file"),
        ([{"extends": "tiny", "optimizer": {"lr_": 1}}], {}, "Did you mean optimizer.lr"),
        ([{"extends": "tiny", "reward": {"function": len}}], {}, "reward.function is a builtin"),
        (["tiny", {"run": {"steps": 1}}], {}, "is no override"),
        (["tiny", "run.steps=many"], {}, "run.steps is 'many'"),
        (["tiny"], {"reward": 1.0}, "must be a function"),
        (["tiny"], {"reward": Deaf}, r"an instance: Deaf\(\)"),
        (["tiny"], {"reward": _holding(LOCK)}, "can't be sent to another process"),
        (["tiny"], {"train_data": "rows.jsonl"}, "name a file in data.train"),
        (["tiny"], {"train_data": {"train": []}}, "one split"),
        (["tiny"], {"val_data": [{"prompt": "1"}, "2"]}, "val_data, row 2 is '2'"),
        (["tiny"], {"val_data": [{"prompt": "1", "answer": LOCK}]}, "more than data"),
        (["tiny"], {"callbacks": Deaf()}, "must be a list"),
        (["tiny"], {"callbacks": [print]}, "is no callback"),
        (["tiny"], {"callbacks": [Misspelt()]}, "Did you mean on_step"),
        (["tiny"], {"callbacks": [Deaf()]}, r"on_step\(self, event\)"),
        (["tiny"], {"callbacks": [Deaf]}, r"on_step\(self, event\)"),
        (["tiny"], {"callbacks": [Waiting()]}, "is async"),
        (["tiny"], {"callbacks": [Needy]}, "needs arguments"),
        (["tiny"], {"nproc": 0}, "from 1"),
    ],
)
def test_bad_input_raises_one_exception(arguments, keywords, told, monkeypatch):
    monkeypatch.setattr("megarl.api.call.run_child", lambda _: pytest.fail("it was accepted"))
    with pytest.raises(megarl.InputError, match=told):
        megarl.train(*arguments, **keywords)


def test_export_refuses_bad_input(tmp_path):
    with pytest.raises(megarl.InputError, match="must be one of"):
        megarl.export(tmp_path, tmp_path / "out", dtype="int8")
    with pytest.raises(megarl.InputError, match="checkpoint"):
        megarl.export(tmp_path, tmp_path / "out")


def test_a_dict_is_read_as_its_yaml_file_would_be(tmp_path):
    text = "extends: tiny\nrun: {dir: runs/a, profile: [2]}\noptimizer: {lr: 0.5}\n"
    (tmp_path / "a.yaml").write_text(text)
    values = {
        "extends": "tiny",
        "run": {"dir": Path("runs/a"), "profile": (2,)},
        "optimizer": {"lr": np.float32(0.5)},
    }
    assert load_config(values) == load_config(str(tmp_path / "a.yaml"))
    assert "extends" in values


def test_the_import_brings_no_torch():
    done = python("-c", "import sys, megarl; megarl.train, megarl.events; print(*sys.modules)")
    assert "megarl.api" in done.stdout.split()
    assert not {"torch", "transformers"} & set(done.stdout.split())


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setenv(objects.FOLDER_VARIABLE, str(tmp_path))
    return lambda rows: list(open_files([store_rows(rows, tmp_path, "train_data")], Data())[0])


def test_rows_keep_their_values(read):
    chat = ({"role": "user", "content": "Roots of x² = 4?"},)
    (row,) = read([{"prompt": chat, "answer": np.array([2, -2]), "extra_info": {7: {"a"}}}])
    assert row.prompt == list(chat)
    assert row.ground_truth == [2, -2]
    assert row.extra_info == {7: {"a"}}
    assert row.where == "train_data, row 1"


def test_a_datasets_padding_is_not_the_authors(read):
    class Dataset(list):
        features = None

    message = {"role": "user", "content": "1", "name": None}
    (row,) = read(Dataset([{"prompt": [message], "answer": "odd"}]))
    assert row.prompt == [{"role": "user", "content": "1"}]


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        ([], "train_data has no rows"),
        ([{"prompt": "1"}, {"answer": "2"}], 'train_data, row 2 has no "prompt"'),
        ([{"prompt": "Put it in \boxed{}."}], "train_data, row 1: .*one backslash"),
    ],
)
def test_bad_rows_are_named(read, rows, told):
    with pytest.raises(megarl.InputError, match=told):
        read(rows)


def test_a_saved_config_says_what_to_pass_again():
    with pytest.raises(megarl.InputError, match="passed to megarl as `train_data`"):
        open_files(["object:train_data"], Data())


CELL = """
WEIGHT = {weight}
def helper(text): return len(text) {operator} 1
def make(bonus):
    def reward(solution_str): return sum(WEIGHT * helper(w) for w in solution_str.split()) + bonus
    return reward
"""


def _notebook_reward(file="cell_1", blank_lines=0, weight=1, operator="+", bonus=0):
    namespace = {"__name__": "__main__"}
    source = "\n" * blank_lines + CELL.format(weight=weight, operator=operator)
    exec(compile(source, file, "exec"), namespace)
    return namespace["make"](bonus)


def test_a_fingerprint_follows_code_and_captured_values_but_not_their_place():
    first = fingerprint(_notebook_reward())
    assert fingerprint(_notebook_reward(file="cell_9", blank_lines=3)) == first
    changes = [{"weight": 2}, {"operator": "-"}, {"bonus": 1}]
    others = [_notebook_reward(**change) for change in changes]
    others += [functools.partial(_notebook_reward(), solution_str=text) for text in "ab"]
    assert len({first, *map(fingerprint, others)}) == 6


@pytest.mark.parametrize(
    "make",
    [
        lambda n: re.compile(f"a{{{n}}}"),
        lambda n: np.full(2000, n),
        lambda n: np.float32(n),
        lambda n: Path(f"judge_{n}"),
        lambda n: Fraction(n, 3),
        lambda n: argparse.Namespace(weight=n),
        lambda n: events.SaveEvent(n, Path("run"), None, Path("step")),
    ],
)
def test_a_fingerprint_follows_captured_data_of_other_modules(make):
    first, again, other = (fingerprint(_notebook_reward(bonus=make(n))) for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "cell",
    [
        "class Base:\n  weight = {n}",
        "class Base:\n  def helper(self): return {n}",
        "class Base:\n  @staticmethod\n  def helper(): return {n}",
        "class Base:\n  @property\n  def weight(self): return {n}",
    ],
)
def test_a_fingerprint_follows_all_of_an_objects_class(cell):
    def digest(n):
        namespace = {"__name__": "__main__"}
        exec(cell.format(n=n) + "\nclass Reward(Base):\n  def __call__(self): ...", namespace)
        reward = namespace["Reward"]()
        before = fingerprint(reward)
        cloudpickle.dumps(reward)  # which leaves a note on the class
        assert fingerprint(reward) == before
        return before

    assert digest(1) == digest(1) != digest(2)


def test_a_fingerprint_follows_a_scripts_function_inside_a_librarys():
    digests = {fingerprint(functools.partial(map, _notebook_reward(weight=n))) for n in (1, 2)}
    assert len(digests) == 2


def test_a_fingerprint_visits_shared_values_once():
    def tree(leaf):
        for _ in range(64):
            leaf = [leaf, leaf]
        return leaf

    assert fingerprint([tree(1), np]) != fingerprint([tree(2), np])


def test_an_agent_and_an_environment_are_named_by_their_references():
    for key, code in {"agent": lambda episode: 1.0, "environment": Deaf}.items():
        with Call("train", None) as call:
            call.configure("tiny", [], None, None, None, {key: code})
            assert call._settings["rollout"][key] == f"object:{key}"
