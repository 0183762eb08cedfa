"""Runs with `rollout.tools`: what start-up says, the bundled task, and a tiny model that learns."""

import json
from pathlib import Path

import pytest
import tokenizers

from megarl.builtin import calculator
from megarl.builtin.tasks import REWARDS, task_rows
from megarl.config.load import load_config
from megarl.data.sample_files import read_samples
from megarl.errors import InputError
from megarl.inputs import load_prompts
from megarl.rollout.episodes.checks import OptionalScorer, check_episodes
from tests.support.agents import END, HERMES, Model, call
from tests.support.models import write_model
from tests.support.processes import megarl, read_jsonl

NO_TOOLS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PEEK = call("peek")
COIN = '''
import itertools

sides = itertools.cycle(["heads", "tails"])

def peek() -> str:
    """Shows the coin."""
    return next(sides)

def reward(messages):
    shown = [message["content"] for message in messages if message["role"] == "tool"]
    return (bool(shown) + (shown[-1:] == [messages[-1]["content"]])) / 2
'''
RECIPE = """
model: {path: model}
data: {train: [rows.jsonl], max_prompt_tokens: 16}
rollout: {tools: ["coin.py:peek"], tool_format: hermes, max_turns: 2, prompts_per_step: 4,
          samples_per_prompt: 8, max_response_tokens: 24, stop: [heads, tails, "</tool_call>"]}
reward: {function: "coin.py:reward", workers: 1}
optimizer: {lr: 3e-3}
run: {dir: run, steps: 10, keep_samples: true}
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text('{"prompt": [{"role": "user", "content": "coin"}]}\n' * 4)


def test_the_warm_start_has_the_text_of_an_episode_that_earns_the_reward(tmp_path):
    model = Model(tmp_path, NO_TOOLS)
    config = load_config("calculator")
    chats = task_rows("builtin:multiply_chats/train")
    assert sum(len(row.prompt) > 1 for row in chats) == len(chats) / 4

    row = task_rows("builtin:multiply/val")[0]
    a, b = (int(word.strip(".")) for word in row.prompt.split()[1::2])
    called, replied, answered = (each["content"] for each in calculator.replies(a, b, True))
    outcome = model.run(
        None,
        model.script(called, answered),
        row.prompt,
        tools=config.rollout.tools,
        tool_format=config.rollout.tool_format,
    )
    assert model.inserted(outcome) == [
        f"\n<|im_start|>tool\n{replied}{END}\n<|im_start|>assistant\n"
    ]
    assert REWARDS["multiply"](outcome.texts[-1], row.ground_truth) == 1
    assert REWARDS["multiply"](called, row.ground_truth) == 0
    assert row.prompt not in {each.prompt for each in task_rows("builtin:multiply/train")}


def test_start_up_counts_the_tokens_of_the_tools_schemas(tmp_path):
    tokenizer = Model(tmp_path, HERMES).tokenizer

    def check(prompt_tokens, response_tokens):
        limits = [f"data.max_prompt_tokens={prompt_tokens}"]
        limits.append(f"rollout.max_response_tokens={response_tokens}")
        return check_episodes(load_config("calculator", limits), tokenizer, ["rows.jsonl"])

    assert check(999, 8) == []
    (note,) = check(64, 999)
    assert "4 prompt(s) are over data.max_prompt_tokens" in note
    assert check(int(note.split()[-1]), 8) == []
    with pytest.raises(InputError, match="no room for a response"):
        check(64, 8)


def test_rows_need_no_answer_where_an_environment_gives_the_reward(tmp_path):
    tokenizer = Model(tmp_path).tokenizer
    config = load_config("tiny_agent", ["data={train: [rows.jsonl], max_prompt_tokens: 99}"])
    scorer = OptionalScorer(config.reward)
    prompts, notes = load_prompts(config, "train", tokenizer, 999, scorer)
    assert notes == []
    forgotten = scorer.score(prompts[0].row, "4")
    assert forgotten.is_broken and "earned no reward of its own" in forgotten.detail


def write_coin_model(folder):
    """A random model, for which a whole call is one token."""
    words = ["?", END, "<|im_start|>", "user", "assistant", "coin", "heads", "tails", PEEK]
    write_model(folder, model_type="llama", vocab_size=len(words), eos_token_id=1)
    vocab = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(words[1:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": NO_TOOLS, "eos_token": END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return vocab


@pytest.mark.slow
def test_a_model_learns_to_call_a_tool():
    vocab = write_coin_model(Path("model"))
    Path("coin.py").write_text(COIN)
    Path("recipe.yaml").write_text(RECIPE)
    megarl("train", "recipe.yaml")
    first, *_, last = read_jsonl("run/metrics.jsonl")
    assert first["critic/score/mean"] < 0.3 and last["critic/score/mean"] > 0.4
    assert first["tools/call_frequency"] < 0.5 and last["tools/call_frequency"] > 0.8
    assert last["episodes/engine_idle_s"] > 0

    samples = read_samples(Path("run/samples/step_10.jsonl"), len(vocab), 99)
    best = max(samples, key=lambda sample: sample.reward)
    assert vocab[PEEK] in best.response_ids[best.mask]
    assert {vocab["heads"], vocab["tails"]} & set(best.response_ids[~best.mask])
