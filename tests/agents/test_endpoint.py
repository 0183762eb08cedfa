"""The endpoint, with the real `openai` client on loopback."""

import asyncio
import json
import socket
import threading
from functools import partial
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from megarl.agents.blocking import uses_blocking_client
from megarl.agents.episode import run_episode
from megarl.agents.generation import Turn
from tests.support.agents import END, call, own, user

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "double", "parameters": SCHEMA}}]


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def client_of(episode, kind=openai.OpenAI, **options):
    return kind(base_url=episode.base_url, api_key=episode.api_key, max_retries=0, **options)


def run(model, agent, generate, **settings):
    outcome = model.run(own(agent), generate, **settings)
    assert not outcome.error, outcome.error
    return outcome


@pytest.mark.parametrize("stream", [False, True])
def test_a_usual_tool_loop_makes_one_exact_line(model, stream):
    def create(client, messages):
        if not stream:
            return client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
        chunks = client.chat.completions.create(
            model="any", messages=messages, stream=True, **options
        )
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chunks:
            state.handle_chunk(chunk)
        return state.get_final_completion()

    seen = []

    def agent(episode):
        messages = episode.messages
        with client_of(episode) as client:
            while True:
                seen.append(create(client, messages))
                message = seen[-1].choices[0].message
                messages.append(message.model_dump())
                if not message.tool_calls:
                    return float(message.content == "buzz")
                for one in message.tool_calls:
                    result = str(2 * json.loads(one.function.arguments)["a"])
                    parts = [{"type": "text", "text": result}]
                    messages.append({"role": "tool", "tool_call_id": one.id, "content": parts})

    first = '<tool_call>{ "arguments":{"a":1},"name":"double" }</tool_call>' + call("double", a=2)
    generate = model.script(first, "buzz")
    outcome = run(model, agent, generate)
    results = "\n<|im_start|>tool\n2<|im_end|>\n<|im_start|>tool\n4<|im_end|>\n"
    expected = f"{first}{END}{results}<|im_start|>assistant\nbuzz{END}"
    assert [line.response_ids for line in outcome.lines] == [model.sampled(expected)]
    assert [one.choices[0].finish_reason for one in seen] == ["tool_calls", "stop"]
    assert (seen[1].usage.prompt_tokens, seen[1].usage.completion_tokens) == (
        len(generate.calls[1]),
        5,
    )
    assert (outcome.reward, outcome.counts) == (1, {"turns": 2, "observations": 1})


def test_stop_and_max_tokens_shorten_the_text_and_the_line_goes_on(model):
    async def agent(episode):  # a plain client in an async agent must not deadlock
        messages = episode.messages
        with client_of(episode) as client:
            for options, text, reason in [
                ({"stop": "Obs:"}, "Act ", "stop"),
                ({"max_tokens": 2}, "Ac", "length"),
                ({}, "Act Obs: 1", "stop"),
            ]:
                reply = client.chat.completions.create(model="m", messages=messages, **options)
                (choice,) = reply.choices
                assert (choice.message.content, choice.finish_reason) == (text, reason)
                messages += [choice.message, user("o")]

    (line,) = run(model, agent, model.script("Act Obs: 1")).lines
    between = f"{END}\n<|im_start|>user\no{END}\n<|im_start|>assistant\n"
    assert model.text(line.response_ids) == f"Act Obs:{between}Ac{between}Act Obs: 1{END}"


def test_sampling_settings_are_overridden_and_counted(model):
    def agent(episode):
        with client_of(episode) as client:
            name = client.models.list().data[0].id
            for options in [
                {"temperature": 0},
                {"logit_bias": {"1": 5}, "seed": 1},
                {"tools": TOOLS, "tool_choice": "required"},
                {"presence_penalty": 0, "user": "me", "n": 2},
            ]:
                reply = client.chat.completions.create(model=name, messages=[user("a")], **options)
            return len(reply.choices)

    outcome = run(model, agent, model.script("b"))
    assert (outcome.reward, outcome.counts) == (2, {"turns": 5, "overridden_settings": 3})


def test_a_malformed_call_comes_back_as_text(model):
    def agent(episode):
        with client_of(episode) as client:
            reply = client.chat.completions.create(model="m", messages=[user("a")], tools=TOOLS)
        message = reply.choices[0].message
        assert (message.content, message.tool_calls) == ("<tool_call>{</tool_call>", None)

    outcome = run(model, agent, model.script("<tool_call>{</tool_call>"))
    assert outcome.counts["malformed_calls"] == 1


def test_bad_requests_get_clear_errors_and_the_episode_goes_on(model):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    cases = [
        ({"messages": []}, 400, "not empty"),
        ({"messages": [{"role": "robot", "content": "a"}]}, 400, "the role 'robot'"),
        ({"messages": [user([image])]}, 400, "no base64"),
        ({"messages": [user("a"), broken, user("b")]}, 400, "not a JSON object"),
        ({"messages": [user("a")], "tools": [{}]}, 400, "A tool must be"),
        ({"messages": [user("a")], "functions": [{"name": "f"}]}, 400, "Use `tools`"),
        ({"messages": [{"role": "assistant", "content": ""}]}, 400, "only the assistant's"),
        ({"messages": [user("a")], "max_tokens": 0}, 400, "max_tokens"),
        ({"messages": [user("a" * 20000)]}, 400, "maximum context length"),
        ({"messages": [user("a" * 2**20)]}, 413, "rollout.max_request_mib"),
    ]

    def agent(episode):
        with client_of(episode) as client:
            for body, status, said in cases:
                with pytest.raises(openai.APIStatusError, match=said) as refusal:
                    client.chat.completions.create(model="m", **body)
                assert refusal.value.status_code == status
            with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
                client.completions.create(model="m", prompt="a")
            client.chat.completions.create(model="m", messages=[user("a")])

    outcome = run(model, agent, model.script("b"), max_request_mib=1)
    assert (outcome.ending, outcome.counts) == ("done", {"turns": 1, "refused_requests": 11})


def test_a_client_passes_by_the_machines_proxy(model, monkeypatch):
    def agent(episode):
        with client_of(episode) as client:
            client.chat.completions.create(model="m", messages=[user("a")])

    with socket.socket() as proxy:  # it refuses connections
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.org")
        assert run(model, agent, model.script("b")).texts == ["b"]


def test_a_client_that_raises_at_the_turn_limit_is_still_scored(model):
    def agent(episode):
        with client_of(episode) as client:
            while True:
                client.chat.completions.create(model="m", messages=[user("a")])

    outcome = run(model, agent, model.script("b"), max_turns=2)
    assert (outcome.ending, len(outcome.lines)) == ("turns", 2)


def test_a_client_that_leaves_cancels_its_turn(model):
    began = threading.Event()
    cancelled = threading.Event()

    async def generate(ids, max_tokens, stop, images, known):
        if began.is_set():
            return Turn(model.sampled("b" + END), "stop")
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    async def agent(episode):
        async with client_of(episode, openai.AsyncOpenAI) as client:
            request = {"model": "m", "messages": [user("a")]}
            first = asyncio.create_task(client.chat.completions.create(**request))
            await asyncio.to_thread(began.wait, 30)
            first.cancel()
            assert await asyncio.to_thread(cancelled.wait, 30)
            await client.chat.completions.create(**request)

    outcome = run(model, agent, generate, max_turns=1)
    assert outcome.counts == {"turns": 1, "dropped_requests": 1}


def test_async_agents_with_the_blocking_client_do_not_wait_for_each_other(model):
    all_asked = asyncio.Barrier(3)

    async def generate(ids, max_tokens, stop, images, known):
        await asyncio.wait_for(all_asked.wait(), 20)
        return Turn(model.sampled("1" + END), "stop")

    async def agent(episode):
        await episode.chat(episode.messages)
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)
        with client:
            reply = client.chat.completions.create(model="m", messages=[user("b")])
        return int(reply.choices[0].message.content)

    async def run_all():
        context = model.context()
        runs = [run_episode(own(agent), model.prompt(), generate, context, 99) for _ in range(3)]
        outcomes = await asyncio.gather(*runs)
        await context.close()
        return outcomes

    assert [(each.error, each.reward) for each in asyncio.run(run_all())] == [("", 1)] * 3


def test_the_blocking_client_is_found_through_helpers_and_objects():
    client = openai.OpenAI(base_url="http://127.0.0.1:9", api_key="none")

    def connect():
        return openai.OpenAI()

    async def with_helper(episode):
        connect()

    async def with_closure(episode):
        client.with_options(api_key=episode.api_key)

    async def without(episode):
        openai.AsyncOpenAI()
        await without(episode)

    class Agent:
        def __init__(self, client):
            self.client = client

        async def play(self, episode):
            self.client.with_options(api_key=episode.api_key)

    agents = [with_helper, partial(with_closure), Agent(client).play, Agent(None).play, without]
    assert list(map(uses_blocking_client, agents)) == [True, True, True, False, False]


def test_episodes_at_once_get_their_own_replies_and_their_keys_end_with_them(model):
    count = 50
    all_asked = asyncio.Barrier(count)
    keys = set()
    shared = []

    async def echo(ids, max_tokens, stop, images, known):
        await all_asked.wait()
        return Turn(model.sampled(model.text(ids).split("#")[1] + END), "stop")

    async def agent(episode):
        if not shared:
            shared.append(client_of(episode, openai.AsyncOpenAI))
        keys.add(episode.api_key)
        client = shared[0].with_options(api_key=episode.api_key)
        reply = await client.chat.completions.create(model="m", messages=episode.messages)
        return int(reply.choices[0].message.content)

    async def too_late(episode):
        async with shared[0] as client:
            with pytest.raises(openai.AuthenticationError, match="has ended"):
                await client.chat.completions.create(model="m", messages=[user("a")])

    async def run_all():
        context = model.context()
        prompts = [model.prompt(f"#{number}#") for number in range(count)]
        runs = [run_episode(own(agent), prompt, echo, context, 99) for prompt in prompts]
        outcomes = await asyncio.wait_for(asyncio.gather(*runs), 120)
        outcomes.append(await run_episode(own(too_late), prompts[0], echo, context, 99))
        await context.close()
        return outcomes

    outcomes = asyncio.run(run_all())
    assert {outcome.error for outcome in outcomes} == {""}
    assert [outcome.reward for outcome in outcomes] == [*range(count), None]
    assert len(keys) == count
    address = urlsplit(str(shared[0].base_url))
    assert address.hostname == "127.0.0.1"
    assert all(one.laddr.port != address.port for one in psutil.Process().net_connections())
