"""The examples of agents: with scripted turns, and with a real model as their commands say."""

import re
import shlex
import socket
import subprocess
import sys

import pytest

from megarl.data.tokenizer import Tokenizer
from tests.support.agents import call, replies, saying
from tests.support.processes import ROOT, megarl

AGENTS = ROOT / "examples/agents"
ROW = {"prompt": "What is 6 times 7?", "answer": "42"}


@pytest.fixture(autouse=True)
def _no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def test_tool(model):
    generate = model.script(call("multiply", a=6, b=7), "42")
    assert replies(model.run(None, generate, ROW, tools=f"{AGENTS}/tools.py:multiply")) == ["42"]


def test_environment(model):
    name = f"{AGENTS}/environment.py:Hints"
    outcome = model.run(None, model.script("50", "?", "42"), ROW, environment=name)
    hints = [message["content"] for message in outcome.messages[2::2]]
    assert (hints, outcome.reward) == (["Too high.", "Answer with a number."], -0.2)


def test_agent(model):
    outcome = model.run(None, model.script("41", "42"), ROW, agent=f"{AGENTS}/agent.py:agent")
    assert "Check that" in model.inserted(outcome)[0]
    assert outcome.texts == ["41", "42"]


def test_openenv(model):
    pytest.importorskip("openenv")
    folder = ROOT / "examples/openenv"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-Bm", "uvicorn", "server:app", "--fd", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            command, cwd=folder, pass_fds=[listener.fileno()], stderr=subprocess.PIPE, text=True
        )
    try:
        assert any("running on" in line for line in server.stderr)
        settings = {"environment": f"{folder}/client.py:Remote", "environment_kwargs": {"url": url}}
        row = {"prompt": "Play.", "seed": 1}  # its secret is 3
        outcome = model.run(None, model.script("5", "2", "3"), row, **settings)
    finally:
        server.kill()
        server.communicate()
    assert not outcome.error, outcome.error
    hints = [message["content"] for message in outcome.messages[2::2]]
    assert (hints, outcome.reward) == (["Lower.", "Higher."], 1)


def test_a_real_tokenizer_gives_the_ids_of_the_whole_chat(model, smollm2, monkeypatch):
    tokenizer = Tokenizer(smollm2)
    monkeypatch.setattr(model, "tokenizer", tokenizer)
    monkeypatch.setattr(model, "sampled", lambda text: tokenizer._inner.encode(text))
    generate = model.script("Hello there.")
    outcome = model.run(saying(" Two  spaces, é.\n", "More."), generate)
    assert len(outcome.messages) == 6
    assert generate.calls[-1] == tokenizer.encode(outcome.messages[:-1])


@pytest.mark.slow
def test_the_agents_command(smollm2, monkeypatch):
    monkeypatch.chdir(AGENTS)
    command = re.search(r"^megarl (.*)", (AGENTS / "agent.py").read_text(), re.MULTILINE)[1]
    assert "inserted | Check that" in megarl(*shlex.split(command), "--count=1").stdout
