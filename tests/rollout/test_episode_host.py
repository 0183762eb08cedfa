"""A real episode worker under a scripted engine: time limits, deaths, and what is left behind."""

import re
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest

from megarl.api.call import Call
from megarl.cluster import leaving
from megarl.config.load import validate
from megarl.config.objects import FOLDER_VARIABLE
from megarl.data.sample import ROUTES, Key, Sample
from megarl.engines.engine import Sampling
from megarl.rollout.calls import EpisodeRequest
from megarl.rollout.episodes import host
from tests.support.agents import END, Model
from tests.support.agents import call as tool_call

DEADLOCK_SECONDS = 400
GAME = """
import ctypes, os, re, subprocess, threading
from pathlib import Path

TRAP = "trap 'touch terminated; exit' TERM; echo; sleep 3600 & wait"
serving = threading.Event()

class Game:
    def reset(self, row):
        self.kind, self.name = row["prompt"].split()
        self.turns = 0
        self.closed = threading.Event()
    def step(self, text):
        self.turns += 1
        if self.kind == "hangs":
            self.closed.wait()
        if self.kind == "raises":
            raise KeyError("no such room")
        if self.kind == "serves" and not Path("served").exists():  # until the worker dies
            Path("served").touch()
            server = subprocess.Popen(["sh", "-c", TRAP], stdout=subprocess.PIPE)
            server.stdout.readline()
            serving.set()
            self.closed.wait()
        if self.kind == "segfaults":
            if not Path("terminated").exists():
                serving.wait(60)
            orphan = subprocess.Popen(["sleep", "3600"], start_new_session=True)
            Path(f"orphan.{orphan.pid}").touch()
            ctypes.string_at(0)
        if self.kind == "spins":
            re.match("(a+)+$", "a" * 99 + "b")  # it never gives up the interpreter's lock
        return "go on", 1, self.turns == 2
    def close(self):
        Path(f"closed.{self.name}").touch()
        self.closed.set()
"""
CLEANERS = """
import asyncio, atexit, subprocess, time
from pathlib import Path

TRAP = "trap 'touch terminated; exit' TERM; echo; sleep 3600 & wait"
atexit.register(Path("exited").touch)

def plain(episode):
    child = subprocess.Popen(["sh", "-c", TRAP], stdout=subprocess.PIPE, start_new_session=True)
    child.stdout.readline()
    try:
        episode.chat(episode.messages)
    finally:
        time.sleep(0.2)
        Path("cleaned.plain").touch()

async def waiting(episode):
    try:
        await episode.chat(episode.messages)
    finally:
        await asyncio.sleep(0.2)
        Path("cleaned.async").touch()

def agent(episode):
    return plain(episode) if "plain" in episode.row["prompt"] else waiting(episode)
"""
HOLDER = '''
import ctypes

def hold() -> None:
    """Keeps the interpreter's lock, as 9**9**9 would."""
    ctypes.PyDLL(None).system(b"touch holding; until [ -e freed ]; do sleep 0.1; done")
'''
CLIENTS = """
import asyncio, json
from urllib.parse import urlsplit

async def post(episode, messages, waits=True):
    url = urlsplit(episode.base_url)
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    try:
        body = json.dumps({"model": "any", "messages": messages}).encode()
        head = f"POST {url.path}/chat/completions HTTP/1.0\\r\\nContent-Length: {len(body)}\\r\\n"
        head += f"Content-Type: application/json\\r\\nAuthorization: Bearer {episode.api_key}\\r\\n"
        writer.write(head.encode() + b"\\r\\n" + body)
        await writer.drain()
        if waits:
            reply = (await reader.read()).partition(b"\\r\\n\\r\\n")[2]
            return json.loads(reply)["choices"][0]["message"]
    finally:
        writer.close()

async def agent(episode):
    kind, name = episode.row["prompt"].split()
    if kind == "drops":
        await post(episode, [{"role": "user", "content": "never mind"}], waits=False)
    first = await post(episode, episode.messages)
    if kind == "hangs":
        await asyncio.sleep(3600)
    second = await post(episode, [*episode.messages, first, {"role": "user", "content": "more"}])
    return float(first["content"] == second["content"] == name)
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("game.py").write_text(GAME)
    Path("clients.py").write_text(CLIENTS)
    return Model(tmp_path)


def start(model, kinds, **rollout):
    config = validate({"model": {"path": "none"}, "rollout": rollout})
    episodes = host.EpisodeHost(config, model.folder)
    for n, kind in enumerate(kinds):
        prompt = model.prompt(f"{kind} {n}")
        request = EpisodeRequest(Key(n, 0), prompt.ids, Sampling(200, ()), n, row=prompt.row)
        episodes.add([request])
    return episodes


def turn(model, call, version=0, text=None):
    """The engine answers with the episode's number. Its log-probs and routes are the version."""
    ids = np.array(model.sampled(f"{text or call.key.group}{END}"), np.int32)
    versions = np.full(len(ids), version, np.int32)
    sample = Sample(call.key, call.ids, ids, -versions.astype(np.float32), versions, "stop")
    sample.inputs[ROUTES] = np.full((len(call.ids) + len(ids) - 1, 1, 1), version, np.uint8)
    return sample


def play(model, episodes, after_round=lambda finished: None):
    """Returns the samples in the order of their episodes, and the seed of every call."""
    finished = []
    seeds = []
    versions = Counter()
    deadline = time.monotonic() + DEADLOCK_SECONDS
    while episodes:
        assert time.monotonic() < deadline, "deadlock"
        progress = episodes.poll(0.05)
        finished += progress.finished
        for call in progress.calls:
            seeds.append(call.seed)
            versions[call.key.group] += 1
            episodes.answer([turn(model, call, versions[call.key.group])])
        after_round(finished)
    return sorted(finished, key=lambda sample: sample.key), seeds


def stop_the_clock_until(count, episodes):
    """However slow the machine, no episode times out before `count` have ended."""
    return lambda finished: episodes.pause() if len(finished) < count else None


def workers():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if "episodes.supervisor" in " ".join(child.cmdline())]


def test_a_hang_or_an_exception_costs_one_episode_and_pauses_are_off_the_clock(model):
    kinds = ["plays"] * 6 + ["hangs", "raises"]
    with closing(start(model, kinds, environment="game.py:Game", episode_timeout_s=1e-6)) as it:
        samples, seeds = play(model, it, stop_the_clock_until(7, it))
        assert len(workers()) == 2
    assert not workers()
    assert [sample.course.ending for sample in samples] == ["done"] * 6 + ["time", "error"]
    assert "KeyError: 'no such room'" in samples[7].course.error
    assert len(list(Path().glob("closed.*"))) == 8
    assert len(set(seeds)) == len(seeds) == 14 and set(range(8)) < set(seeds)

    sample = samples[3]
    inserted = f"\n<|im_start|>user\ngo on{END}\n<|im_start|>assistant\n"
    assert model.text(sample.response_ids) == f"3{END}{inserted}3{END}"
    assert model.text(sample.response_ids[sample.mask]) == f"3{END}3{END}"
    assert sample.versions.tolist() == (-sample.logprobs).tolist() == [1, 1, 2, 2]
    # The first call read the prompt and "3". The second read the end of that turn, and the rest.
    routes = [1] * (len(sample.prompt_ids) + 1) + [2] * (len(sample.response_ids) - 2)
    assert sample.inputs[ROUTES].flatten().tolist() == routes
    assert sample.transcript.reward == 2


def test_a_stop_lets_agents_and_their_programs_clean_up(model):
    Path("cleaners.py").write_text(CLEANERS)
    with closing(start(model, ["plain", "async"], agent="cleaners.py:agent")) as it:
        calls = []
        while len(calls) < 2:
            progress = it.poll(0.05)
            assert not progress.finished, progress.finished[0].course.error
            calls += progress.calls
        processes = [*workers(), *workers()[0].children(recursive=True)]
        leaving.clean_up()
        assert not any(process.is_running() for process in processes)
        for name in ("cleaned.plain", "cleaned.async", "exited", "terminated"):
            assert Path(name).exists(), name
        assert it.poll(0) == ([], [], []) and not workers()  # the main thread starts no new one


@pytest.mark.slow
def test_a_closure_from_the_api_is_called_as_a_tool(model, monkeypatch):
    offset = 100

    def add(a: int) -> int:
        """Adds.

        Args:
            a: A number.
        """
        return a + offset

    with Call("train", None) as api:
        api.configure("tiny", [], None, None, None, {"tools": [add]})
        monkeypatch.setenv(FOLDER_VARIABLE, str(api._folder))
        with closing(start(model, ["plays"], tools=api._settings["rollout"]["tools"])) as it:
            while not (calls := it.poll(0.05).calls):
                assert it, "it ended without a call"
            it.answer([turn(model, calls[0], text=tool_call("add", a=23))])
            (sample,), _ = play(model, it)
    assert "tool\n123" in model.text(sample.response_ids[~sample.mask])
    assert sample.course.counts["tool_calls"] == 1 and "add" in sample.course.tool_seconds


def test_an_episode_under_way_holds_the_routes_of_each_token_once(model):
    with closing(start(model, ["plays"], environment="game.py:Game")) as it:
        calls = []
        deadline = time.monotonic() + DEADLOCK_SECONDS
        while len(calls) < 2 and time.monotonic() < deadline:
            for call in it.poll(0.05).calls:
                calls.append(turn(model, call))
                it.answer(calls[-1:])
        (playing,) = it._playing.values()
    held = [kept.inputs[ROUTES] for kept in playing.turns.values()]
    assert all(routes.base is None for routes in held)  # a view would keep the whole alive
    assert sum(map(len, held)) == len(calls[-1].inputs[ROUTES])


@pytest.mark.slow
def test_an_episode_that_kills_its_worker_is_found_and_fails_alone(model, capfd):
    with closing(start(model, ["plays", "segfaults", "serves"], environment="game.py:Game")) as it:
        samples, _ = play(model, it)
    assert [sample.course.ending for sample in samples] == ["done", "error", "done"]
    assert "SIGSEGV" in samples[1].course.error
    printed = capfd.readouterr().err
    assert re.search(r'game.py", line \d+ in step', printed)
    assert "without closing their environments" in printed
    assert Path("terminated").exists()  # the program of an environment that was never closed
    orphans = [int(path.suffix[1:]) for path in Path().glob("orphan.*")]
    assert orphans and not any(map(psutil.pid_exists, orphans)) and not workers()


@pytest.mark.slow
def test_a_worker_that_is_stuck_in_c_is_replaced(model, monkeypatch):
    monkeypatch.setattr(host, "GRACE_SECONDS", 1)
    with closing(start(model, ["spins"], environment="game.py:Game", episode_timeout_s=3)) as it:
        (sample,), _ = play(model, it)
    assert (sample.course.ending, sample.course.error) == ("time", "Its worker stopped answering.")
    assert not workers()


@pytest.mark.slow
def test_a_tool_that_is_stuck_in_c_has_the_tools_time_limit(model, monkeypatch):
    Path("holder.py").write_text(HOLDER)
    close = host.WorkerProcess.close

    def free_and_close(worker):  # or the supervisor would wait ten seconds for it
        Path("freed").touch()
        return close(worker)

    def end_the_tools_time(finished):
        if Path("holding").exists():
            monkeypatch.setattr(host, "GRACE_SECONDS", -600)

    monkeypatch.setattr(host.WorkerProcess, "close", free_and_close)
    with closing(start(model, ["plays"], tools=["holder.py:hold"], tool_timeout_s=600)) as it:
        while not (calls := it.poll(0.05).calls):
            assert it, "it ended without a call"
        asked_at = it._heard_at
        while it._heard_at == asked_at:  # a worker that only waits is still heard from
            assert not it.poll(0.05).finished
        it.answer([turn(model, calls[0], text=tool_call("hold"))])
        (sample,), _ = play(model, it, end_the_tools_time)
    assert sample.course.ending == "error" and "rollout.tool_timeout_s" in sample.course.error


@pytest.mark.slow
def test_two_thousand_episodes_through_the_endpoint_are_all_accounted_for(model):
    kinds = ["drops", "hangs", *["plays"] * 8] * 200
    sockets = []
    with closing(start(model, kinds, agent="clients.py:agent", episode_timeout_s=1e-6)) as it:
        # No call is answered until all episodes have one under way.
        held = []
        while len({call.key.group for call in held}) < len(kinds):
            it.pause()
            progress = it.poll(0.05)
            assert not progress.finished, progress.finished[0].course.error
            held += progress.calls
        it.answer(turn(model, call) for call in held)
        it.pause()
        samples, _ = play(model, it, stop_the_clock_until(1800, it))
        for process in workers():
            sockets += [one for one in process.net_connections() if one.status == "ESTABLISHED"]
    assert [sample.key.group for sample in samples] == list(range(2000))
    outcomes = Counter(
        (kind, sample.course.ending, sample.transcript.reward)
        for kind, sample in zip(kinds, samples, strict=True)
    )
    assert outcomes == {
        ("plays", "done", 1): 1600,
        ("drops", "done", 1): 200,
        ("hangs", "time", None): 200,
    }
    assert not sockets and not workers()
