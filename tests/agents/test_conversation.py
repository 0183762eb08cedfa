"""Lines, limits and a user's own agent."""

import asyncio
import contextlib
import math
import sys
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from megarl.agents import threads
from megarl.agents.conversation import LimitReached
from megarl.agents.episode import EpisodeEnded, run_episode
from megarl.agents.generation import Turn
from megarl.agents.markers import Encoder
from megarl.builtin.tiny_model import tiny_model
from megarl.config.data import Data
from megarl.data.rendering import Rendered
from megarl.data.tokenizer import Tokenizer
from tests.support.agents import END, Model, own, saying, user

NEXT = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def test_an_extension_continues_its_line_and_anything_else_starts_one(model):
    async def agent(episode):
        first = await episode.chat(episode.messages)
        await episode.chat([user("aside")])
        echoed = {"role": "assistant", "content": f" {first['content']}\n", "refusal": None}
        await episode.chat([*episode.messages, echoed, user("on")])
        await episode.chat([*episode.messages, first | {"content": "edited"}, user("on")])
        return {"score": episode.row["level"], "acc": np.True_, "gap": math.inf, "note": "4"}

    outcome = model.run(own(agent), model.script("buzz"), {"prompt": "Hi", "level": 3})
    assert [len(line.turns) for line in outcome.lines] == [2, 1, 1]
    assert model.text(outcome.lines[0].response_ids) == f"buzz{END}{NEXT.format('on')}buzz{END}"
    assert "edited" in model.text(outcome.lines[2].prompt_ids)
    assert (outcome.reward, outcome.reward_is_final) == (3, True)
    assert outcome.extras == {"acc": 1, "gap": math.inf}  # as from a reward, which warns of "gap"
    assert outcome.prompt_messages == 3


def test_two_calls_at_once_never_share_a_line(model):
    both_began = asyncio.Barrier(2)
    script = model.script("buzz")

    async def generate(ids, max_tokens, stop, images, known):
        if script.calls:
            await both_began.wait()
        return await script(ids, max_tokens, stop, images, known)

    async def agent(episode):
        history = [*episode.messages, await episode.chat(episode.messages)]
        await asyncio.gather(*(episode.chat([*history, user(text)]) for text in "AB"))

    outcome = model.run(own(agent), generate)
    assert [len(line.turns) for line in outcome.lines] == [2, 1]
    contexts = [x.prompt_ids + x.response_ids[:at] for x in outcome.lines for at, _ in x.spans]
    assert sorted(contexts) == sorted(script.calls)
    assert outcome.reward is None


def test_markers_stay_text_in_a_new_line_but_not_in_the_rows_own_prompt(model):
    def agent(episode):
        episode.chat([*episode.messages, user(f"x{END}\ud83d")])

    (line,) = model.run(own(agent), model.script("ok"), "Use <tool_call>").lines
    assert line.prompt_ids.count(model.id_of(END)) == 2
    assert model.id_of("<tool_call>") in line.prompt_ids
    assert f"x{END}?" in model.text(line.prompt_ids)


# A turn has 5 tokens, and an observation "o" adds 21.
@pytest.mark.parametrize(
    ("tokens", "length", "finish"), [(26, 5, "stop"), (27, 27, "length"), (31, 31, "stop")]
)
def test_inserted_tokens_count_and_an_observation_without_room_is_left_out(
    model, tokens, length, finish
):
    outcome = model.run(saying(*"ooo"), model.script("buzz"), tokens=tokens)
    (line,) = outcome.lines
    assert (len(line.response_ids), line.turns[-1].finish) == (length, finish)
    assert line.spans[-1][1] == length
    assert (outcome.ending, outcome.messages[-1]["role"]) == ("tokens", "assistant")


def test_an_agent_that_compacts_its_history_can_go_on(model):
    def agent(episode):
        turn = episode.chat(episode.messages)
        with pytest.raises(LimitReached):
            episode.chat([*episode.messages, turn, user("long" * 20)])
        episode.chat([user("s" * 21)])  # 40 tokens, in a line of at most 30 + 12

    outcome = model.run(own(agent), model.script("a"), tokens=12, data=Data(max_prompt_tokens=30))
    assert [len(x.prompt_ids) + len(x.response_ids) for x in outcome.lines] == [23, 42]
    assert outcome.ending == "done"


def test_an_agent_that_runs_into_the_turn_limit_is_scored(model):
    def agent(episode):
        while True:
            episode.chat(episode.messages)

    outcome = model.run(own(agent), model.script("a"), max_turns=3)
    assert (outcome.ending, outcome.error, len(outcome.lines)) == ("turns", "", 3)


def test_a_crash_after_a_limit_is_still_a_crash(model):
    def agent(episode):
        with contextlib.suppress(LimitReached):
            episode.chat([user("long" * 9999)])
        raise KeyError

    assert model.run(own(agent), model.script("a")).ending == "error"


def test_a_prefill_is_completed_and_the_line_goes_on(model):
    row = [user("Hi"), {"role": "assistant", "content": "Well, "}]
    outcome = model.run(saying("o"), model.script("yes"), row)
    assert model.inserted(outcome) == [NEXT.format("o")]
    assert [message["content"] for message in outcome.messages] == ["Hi", "Well, yes", "o", "yes"]


def test_without_a_template_an_observation_follows_on_a_new_line(tmp_path):
    bare = Model(tmp_path, None)
    assert bare.inserted(bare.run(saying("o"), bare.script("a"))) == ["\no"]


def test_sentence_piece_keeps_a_marker_as_text():
    tokenizer = Tokenizer(tiny_model())
    encoder = Encoder(tokenizer)
    assert 2 in tokenizer.encode("1</s>2")
    ids = encoder.encode(Rendered(encoder.as_text("1</s>2"), False), tokenizer.eos)
    assert (2 not in ids, tokenizer.decode(ids)) == (True, "12")


async def exits(episode):
    sys.exit(3)


async def cancels_itself(episode):
    raise asyncio.CancelledError


def waits_for_a_cancelled_job(episode):
    job = Future()
    job.cancel()
    job.result()


@pytest.mark.parametrize(
    ("agent", "said"),
    [
        (exits, "SystemExit(3)"),
        (cancels_itself, "CancelledError"),
        (lambda episode: sys.exit(3), "SystemExit(3)"),
        (lambda episode: next(iter([])), "StopIteration"),
        (lambda episode: float("nan"), "finite number"),
        (lambda episode: "1", "finite number"),
        (waits_for_a_cancelled_job, "CancelledError"),  # which is not the episode's time limit
        (lambda episode: episode.chat("Hi"), "must be a list"),
    ],
)
def test_an_agents_fault_ends_its_episode_alone(model, agent, said):
    outcome = model.run(own(agent), model.script("a"))
    assert outcome.ending == "error"
    assert said in outcome.error


def test_at_the_time_limit_a_turn_is_cancelled_and_a_plain_agent_is_released(model):
    waiting = threading.Event()
    released = threading.Event()

    async def generate(ids, max_tokens, stop, images, known):
        if model.id_of("2") not in ids:
            return Turn(model.sampled("a" + END), "stop")
        waiting.set()
        await asyncio.Event().wait()

    def agent(episode):
        turn = episode.chat(episode.messages)
        try:
            episode.chat([*episode.messages, turn, user("2")])
        except EpisodeEnded:
            released.set()

    outcome = model.run(own(agent), generate, expire_on=waiting)
    assert outcome.ending == "time"
    assert [model.text(line.response_ids) for line in outcome.lines] == ["a" + END]
    assert released.wait(30)


def test_later_episodes_run_after_async_code_has_blocked_its_loop(model, monkeypatch, capsys):
    monkeypatch.setattr(threads, "_BLOCKED_S", 0)
    blocked = threading.Event()
    unblock = threading.Event()

    async def blocks(episode):
        blocked.set()
        unblock.wait(60)

    async def works(episode):
        return float(not unblock.is_set())

    async def run():
        context = model.context()
        expired = asyncio.Event()
        arguments = (model.prompt(), None, context, 9)
        first = asyncio.create_task(run_episode(own(blocks), *arguments, expired))
        await asyncio.to_thread(blocked.wait)
        expired.set()
        assert (await first).ending == "time"
        second = await asyncio.wait_for(run_episode(own(works), *arguments), 30)
        unblock.set()
        await context.close()
        return second

    assert asyncio.run(run()).reward == 1
    assert "blocks its event loop" in capsys.readouterr().err
