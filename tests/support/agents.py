"""Episodes without an engine: a chat template over a tokenizer of bytes, and scripted turns."""

import asyncio
import json
import re

import numpy as np
import tokenizers

from megarl.agents.environments import Environment
from megarl.agents.episode import Context, run_episode
from megarl.agents.generation import Turn
from megarl.agents.loading import load_agent
from megarl.agents.loops import BuiltinAgent, EnvironmentClass, OwnAgent
from megarl.agents.tools import FunctionTool, by_name
from megarl.config.agents import Agents
from megarl.config.data import Data
from megarl.config.sandbox import Sandbox
from megarl.data.fields import Keys, parse
from megarl.data.prompts import Prompt, render
from megarl.data.tokenizer import Tokenizer

END = "<|im_end|>"
# A template with hermes calls, in which a tool has a role of its own.
HERMES = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL = re.compile(r"<[|｜][^<>\s{']+[|｜]>|<(?:start|end)_of_turn>")
_ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def user(text):
    return {"role": "user", "content": text}


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Model:
    """Its tokenizer merges "zz", and it samples single letters, so tokenising again would show."""

    def __init__(self, folder, template=HERMES, stops=(END,)):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocab = {letter: number for number, letter in enumerate([*letters, "zz"])}
        self._sampler = self._bytes(vocab, [], template, stops)
        self._bytes(vocab, [("z", "z")], template, stops).save(str(folder / "tokenizer.json"))
        settings = {"chat_template": template, "eos_token": stops[0], "bos_token": ""}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        ids = [self.id_of(stop) for stop in stops]
        (folder / "config.json").write_text(json.dumps({"eos_token_id": ids}))
        self.folder = folder
        self.tokenizer = Tokenizer(folder)

    @staticmethod
    def _bytes(vocab, merges, template, stops):
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens([*stops, *sorted(set(_SPECIAL.findall(template or "")))])
        inner.add_tokens(sorted(set(_ADDED.findall(template or ""))))
        return inner

    def id_of(self, token):
        return self._sampler.token_to_id(token)

    def sampled(self, text):
        return self._sampler.encode(text).ids

    def text(self, ids):
        return self.tokenizer.decode_prompt(ids)

    def script(self, *texts, end=END):
        """A `generate` that samples these turns. Its `calls` are the ids that it was given."""

        async def generate(ids, max_tokens, stop, images, known):
            text = texts[min(len(generate.calls), len(texts) - 1)] + end
            generate.calls.append(list(ids))
            for string in stop:
                text = text[: text.index(string) + len(string)] if string in text else text
            turn = self.sampled(text)
            return Turn(turn[:max_tokens], "length" if len(turn) > max_tokens else "stop")

        generate.calls = []
        return generate

    def prompt(self, row="Hi", data=Data()):  # noqa: B008
        row = parse(row if isinstance(row, dict) else {"prompt": row}, Keys(), "row 1")
        rendered = render(row, self.tokenizer, data)
        row.opening = rendered.opening
        return Prompt(row, np.array(self.tokenizer.encode_rendered([rendered])[0], np.int32))

    def context(self, data=None, **settings):
        return Context(Agents(**settings), data or Data(max_prompt_tokens=9999), self.tokenizer)

    def run(self, agent, /, generate, row="Hi", tokens=2000, expire_on=None, data=None, **settings):
        """An episode's outcome. With no `agent`, the settings name it.

        Its time runs out when `expire_on`, a threading.Event, is set.
        """
        context = self.context(data, **settings)

        async def run():
            expired = asyncio.Event()
            if expire_on:
                waiting = asyncio.create_task(asyncio.to_thread(expire_on.wait, 60))
                waiting.add_done_callback(lambda _: expired.set())
            try:
                chosen = agent or load_agent(context, Sandbox())
                prompt = self.prompt(row, context.data)
                return await run_episode(chosen, prompt, generate, context, tokens, expired)
            finally:
                await context.close()

        return asyncio.run(run())

    def inserted(self, outcome):
        """The text between the turns of an episode's only line."""
        assert not outcome.error, outcome.error
        (line,) = outcome.lines
        gaps = zip(line.spans, line.spans[1:], strict=False)
        return [self.text(line.response_ids[end:start]) for (_, end), (start, _) in gaps]


def with_tools(*functions):
    return BuiltinAgent(by_name(map(FunctionTool, functions)), None)


def with_environment(factory, *functions, kind=Environment):
    return BuiltinAgent(by_name(map(FunctionTool, functions)), EnvironmentClass(kind, factory, {}))


def own(function):
    return OwnAgent(function)


def saying(*observations):
    """An environment that gives these observations, and is then done."""

    class Saying:
        def reset(self, row):
            self.left = list(observations)

        def step(self, text):
            return (self.left.pop(0), 0, False) if self.left else ("unseen", 1, True)

    return with_environment(Saying)


def replies(outcome):
    assert not outcome.error, outcome.error
    return [message["content"] for message in outcome.messages if message["role"] == "tool"]
