"""Environments of megarl's own kind, of TRL's and of skyrl-gym's."""

import threading

import numpy as np
import pytest

from megarl.agents import environments, loading, threads
from megarl.agents.environments import SkyrlEnvironment, TrlEnvironment
from megarl.config.data import Data
from megarl.config.sandbox import Sandbox
from megarl.errors import InputError
from tests.support.agents import call, replies, user, with_environment


class Guess:
    def __init__(self, prize=1):
        self.prize = prize
        self.thread = threading.get_ident()

    def reset(self, row):
        self.secret = row.pop("secret")
        return row.get("start")

    def step(self, text):
        assert threading.get_ident() == self.thread
        return ("Won.", self.prize, True) if text == self.secret else ("No.", -0.25, False)


class AsyncGuess(Guess):
    async def reset(self, row):
        return super().reset(row)

    async def step(self, text):
        self.thread = threading.get_ident()
        return super().step(text)


def contents(outcome):
    assert not outcome.error, outcome.error
    return [message["content"] for message in outcome.messages]


@pytest.mark.parametrize("game", [Guess, AsyncGuess])
def test_rewards_add_up_and_the_last_observation_is_left_out(model, game):
    row = {"prompt": "Hi", "secret": "b"}
    outcome = model.run(with_environment(game), model.script("a", "b"), row)
    assert contents(outcome) == ["Hi", "a", "No.", "b"]
    assert (outcome.reward, outcome.reward_is_final, outcome.ending) == (0.75, False, "done")
    assert "secret" in row


@pytest.mark.parametrize("start", ["Guess.", [user("Guess.")]])
def test_reset_may_give_the_prompt(model, start):
    row = {"prompt": "Hi", "secret": "a", "start": start}
    data = Data(system_prompt="Play.")
    outcome = model.run(with_environment(Guess), model.script("a"), row, data=data)
    assert outcome.lines[0].prompt_ids == model.prompt("Guess.", data).ids.tolist()


@pytest.mark.parametrize(
    ("limit", "ending"), [({"max_turns": 1}, "turns"), ({"tokens": 2}, "tokens")]
)
def test_the_last_turn_is_stepped_too(model, limit, ending):
    row = {"prompt": "Hi", "secret": "b"}
    outcome = model.run(with_environment(Guess), model.script("aaa"), row, **limit)
    assert (outcome.reward, outcome.ending) == (-0.25, ending)


def test_calls_go_to_tools_and_other_turns_to_the_environment(model):
    def hint() -> str:
        """Hints."""
        return "b"

    generate = model.script("a", call("hint"), "b")
    outcome = model.run(with_environment(Guess, hint), generate, {"prompt": "Hi", "secret": "b"})
    assert contents(outcome) == ["Hi", "a", "No.", "", "b", "b"]
    assert (len(outcome.lines), outcome.reward) == (1, 0.75)


def test_a_row_chooses_its_environment(model):
    game = f"{__file__}:Guess"
    settings = {
        "environment": {"small": game, "large": game},
        "environment_kwargs": {"prize": 2, "large": {"prize": 9}},
    }
    row = {"prompt": "Hi", "secret": "a"}
    choices = [{"environment": "small"}, {"env_class": "large"}, {"environment": None}]
    outcomes = [model.run(None, model.script("a"), row | one, **settings) for one in choices]
    assert [(one.reward, one.error) for one in outcomes] == [(2, ""), (9, ""), (None, "")]
    agent = loading.load_agent(model.context(**settings), Sandbox())
    for choice, said in [({"environment": "smal"}, "Did you mean small"), ({}, 'no "environment"')]:
        with pytest.raises(InputError, match=said):
            agent.check_row(model.prompt(row | choice).row)


@pytest.mark.parametrize(
    ("result", "said"),
    [
        (KeyError("lost"), "KeyError: 'lost'"),
        (TimeoutError("no answer"), "in step"),  # asyncio would copy it without its traceback
        (("o", 1, False, False, {}), "must return (observation, reward, done)"),
        (("o", False, 0.5), "must return (observation, reward, done)"),
        ((None, 1, False), "text or messages"),
        (({"board": 1}, 1, False), "Write it out as text"),
        (("o", np.ones(2), True), "finite number"),
        (("o", float("inf"), True), "finite number"),
    ],
)
def test_a_crash_ends_the_episode_and_the_environment_is_closed(model, result, said):
    closed = []

    class Broken:
        def reset(self, row): ...

        def step(self, text):
            if isinstance(result, Exception):
                raise result
            return result

        async def close(self):
            closed.append(True)

    outcome = model.run(with_environment(Broken), model.script("a"))
    assert (outcome.ending, len(outcome.lines), closed) == ("error", 1, [True])
    assert said in outcome.error
    assert "megarl/agents" not in outcome.error


@pytest.mark.parametrize("place", ["reset", "step"])
def test_an_environment_that_hangs_is_closed(model, place):
    hanging = threading.Event()
    closed = threading.Event()

    class Hangs:
        def reset(self, row): ...

        def close(self):
            closed.set()

    setattr(Hangs, place, lambda self, _: (hanging.set(), closed.wait(60)))
    outcome = model.run(with_environment(Hangs), model.script("a"), expire_on=hanging)
    assert (outcome.ending, closed.is_set()) == ("time", True)


def test_an_async_environment_that_blocks_its_loop_is_closed(model, monkeypatch):
    monkeypatch.setattr(threads, "_BLOCKED_S", 0.05)
    hanging = threading.Event()
    closed = threading.Event()

    class Blocks(AsyncGuess):
        async def step(self, text):
            hanging.set()
            closed.wait(60)

        async def close(self):
            closed.set()

    row = {"prompt": "Hi", "secret": "a"}
    outcome = model.run(with_environment(Blocks), model.script("a"), row, expire_on=hanging)
    assert (outcome.ending, closed.is_set(), outcome.counts["close_errors"]) == ("time", True, 0)


@pytest.mark.parametrize("hangs", [False, True])
def test_a_failure_to_close_is_counted_and_costs_nothing(model, monkeypatch, capsys, hangs):
    monkeypatch.setattr(environments, "_CLOSE_S", 0.05)
    over = threading.Event()

    class Stuck(Guess):
        def close(self):
            over.wait(60 if hangs else 0)
            raise OSError

    outcome = model.run(with_environment(Stuck), model.script("a"), {"prompt": "Hi", "secret": "a"})
    over.set()
    assert (outcome.ending, outcome.reward, outcome.counts["close_errors"]) == ("done", 1, 1)
    assert ("close took over" if hangs else "environment's close") in capsys.readouterr().err


class Counter:
    def reset(self, target, **columns):
        self.target = target
        self.count = 0
        return f" Reach {target}."

    def increment(self, step: int) -> int:
        """Counts on.

        Args:
            step: By how much.
        """
        self.count += step
        return self.count

    async def get_reward(self):
        return float(self.count == self.target)

    def _hidden(self): ...

    @staticmethod
    def helper(text): ...


@pytest.mark.parametrize("limit", [{}, {"max_turns": 2}])
def test_trls_class(model, limit):
    both = call("increment", step=2) + call("increment", step=3)
    generate = model.script(both, both if limit else "done")
    agent = with_environment(Counter, kind=TrlEnvironment)
    outcome = model.run(agent, generate, {"prompt": "Count.", "target": 5}, **limit)
    assert (replies(outcome), outcome.reward) == (["2", "5"], 1)
    prompt = model.text(generate.calls[0])
    assert "Count. Reach 5." in prompt
    assert prompt.count('"name"') == 1
    assert '"required": ["step"]' in prompt


class TextEnv:
    def __init__(self, env_config, extras):
        self.truth = extras["reward_spec"]["ground_truth"]
        self.facts = {"max_turns": extras["max_turns"], "size": env_config.board.size, "name": "x"}

    def init(self, prompt):
        return [*prompt, user("Go.")], {}

    def step(self, action):
        right = action == self.truth
        return {"observations": [user("No.")], "reward": 0.5, "done": right, "metadata": {}}

    def get_metrics(self):
        return self.facts


def test_skyrls_class(model):
    row = {"prompt": [user("Hi")], "env_class": "x", "reward_spec": {"ground_truth": "b"}}
    settings = {"environment_kwargs": {"board": {"size": 8}}, "max_turns": 4}
    name = f"skyrl:{__file__}:TextEnv"
    outcome = model.run(None, model.script("a", "b"), row, environment=name, **settings)
    assert contents(outcome) == ["Hi", "Go.", "a", "No.", "b"]
    assert (outcome.reward, outcome.extras) == (1, {"max_turns": 4, "size": 8})
    with pytest.raises(InputError, match="no method init"):
        SkyrlEnvironment.check(Guess, {}, "Guess")


def test_skyrl_gyms_own_environment(model):
    pytest.importorskip("skyrl_gym")
    row = {"prompt": [user("2 + 2?")], "reward_spec": {"ground_truth": "4"}}
    generate = model.script("#### 3", "#### 4")
    outcome = model.run(None, generate, row, environment="skyrl:gsm8k_multi_turn", max_turns=4)
    assert (outcome.error, outcome.counts["turns"]) == ("", 2)
    assert outcome.reward == pytest.approx(0.2 / 4 + 1)
