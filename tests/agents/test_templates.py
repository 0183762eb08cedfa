"""With real chat templates, an episode's ids are the sampled ones and what the template adds."""

import functools
import threading

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

from megarl.config.data import Data
from megarl.errors import InputError
from tests.support.agents import END, Model, call, own, replies, saying, user, with_tools

DEEPSEEK_END = "<｜end▁of▁sentence｜>"
STOPS = {
    "Qwen2.5": [END, "<|endoftext|>"],
    "Qwen2.5-VL": [END],
    "Qwen3": [END],
    "Qwen3.5": [END],
    "Llama-3.1": ["<|eot_id|>", "<|eom_id|>"],
    "gemma-3": ["<eos>", "<end_of_turn>"],
    "GLM-4.5": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gpt-oss": ["<|return|>", "<|call|>"],
    "DeepSeek-R1-Distill": [DEEPSEEK_END],
}
CHATML = "\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
LLAMA = "<|start_header_id|>{}<|end_header_id|>\n\n"
GEMMA = "\n<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n"
# For each template, read from its source: an answer as sampled, and what a user's reply adds.
ANSWERS = {
    "Qwen2.5": ("buzz" + END, CHATML),
    "Qwen2.5-VL": ("buzz" + END, CHATML),
    "Qwen3": ("<think>\nhm\n</think>\n\nbuzz" + END, CHATML),
    "Qwen3.5": ("hm\n</think>\n\nbuzz" + END, CHATML + "<think>\n"),
    "Llama-3.1": (
        "buzz<|eot_id|>",
        LLAMA.format("user") + "{}<|eot_id|>" + LLAMA.format("assistant"),
    ),
    "gemma-3": ("buzz<end_of_turn>", GEMMA),
    "GLM-4.5": ("\n<think>hm</think>\nbuzz<|user|>", "\n{}<|assistant|>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>hm<|end|>"
        "<|start|>assistant<|channel|>final<|message|>buzz<|return|>",
        "<|start|>user<|message|>{}<|end|><|start|>assistant",
    ),
    "DeepSeek-R1-Distill": (
        "hm</think>buzz" + DEEPSEEK_END,
        "<｜User｜>{}<｜Assistant｜><think>\n",
    ),
}
HERMES = (
    '<tool_call>\n{{"name": "repeat", "arguments": {{"text": "{}", "times": 2}}}}\n</tool_call>'
)
QWEN_XML = (
    "<tool_call>\n<function=repeat>\n<parameter=text>\n{}\n</parameter>\n"
    "<parameter=times>\n2\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "\n<tool_call>repeat\n<arg_key>text</arg_key>\n<arg_value>{}</arg_value>\n"
    "<arg_key>times</arg_key>\n<arg_value>2</arg_value>\n</tool_call>"
)
TWO_HERMES = f"{HERMES.format(7)}\n{HERMES.format(8)}"
# A turn that calls `repeat` with "7", and with "8" where the format has room for two calls.
CALLS = {
    "Qwen2.5": TWO_HERMES + END,
    "Qwen3": f"<think>\nhm\n</think>\n\n{TWO_HERMES}{END}",
    "Qwen3.5": f"hm\n</think>\n\n{QWEN_XML.format(7)}\n{QWEN_XML.format(8)}{END}",
    "Llama-3.1": '{"name": "repeat", "parameters": {"text": "7", "times": 2}}<|eot_id|>',
    "GLM-4.5": f"\n<think>hm</think>{GLM.format(7)}{GLM.format(8)}<|observation|>",
    "gpt-oss": "<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.repeat"
    '<|channel|>commentary json<|message|>{"text": "7", "times": 2}<|call|>',
}


def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: The text.
        times: How often.
    """
    return text * times


@pytest.fixture(scope="module")
def real(shared_data, tmp_path_factory):
    @functools.cache
    def model_of(name):
        template = (shared_data / "chat_templates" / f"{name}.jinja").read_text()
        return Model(tmp_path_factory.mktemp(name), template, STOPS[name])

    return model_of


def test_every_template_is_covered(shared_data):
    assert {path.stem for path in (shared_data / "chat_templates").iterdir()} == set(STOPS)


@pytest.mark.parametrize("name", STOPS)
def test_observations(real, name):
    model = real(name)
    answer, between = ANSWERS[name]
    generate = model.script(answer, end="")
    outcome = model.run(saying("OBS", "more"), generate)
    assert model.inserted(outcome) == [between.format("OBS"), between.format("more")]
    turn = model.sampled(answer)
    first, second = (model.sampled(between.format(text)) for text in ("OBS", "more"))
    (line,) = outcome.lines
    assert line.prompt_ids == model.tokenizer.encode("Hi")
    assert line.response_ids == turn + first + turn + second + turn
    assert turn != model.tokenizer._inner.encode(answer, add_special_tokens=False)
    # Every turn is trained in the context that it was sampled in.
    assert generate.calls == [line.prompt_ids + line.response_ids[:at] for at, _ in line.spans]
    assert outcome.messages[-1]["content"] == "buzz"


@pytest.mark.parametrize("name", STOPS)
def test_no_instruction_is_dropped(real, name):
    def agent(episode):
        messages = [{"role": "developer", "content": "FIRST"}, user("Hi")]
        reply = episode.chat(messages)
        episode.chat([*messages, reply, {"role": "system", "content": "LATER"}, user("On")])

    model = real(name)
    generate = model.script(ANSWERS[name][0], end="")
    outcome = model.run(own(agent), generate)
    assert "FIRST" in model.text(generate.calls[0])
    if name in ("Qwen3.5", "gemma-3", "gpt-oss", "DeepSeek-R1-Distill"):
        assert "Give it the role user" in outcome.error
    else:
        assert "LATER" in model.inserted(outcome)[0]


@pytest.mark.parametrize("name", CALLS)
def test_two_rounds_of_calls_equal_the_templates_own_rendering(real, name):
    model = real(name)
    generate = model.script(CALLS[name], CALLS[name], ANSWERS[name][0], end="")
    outcome = model.run(with_tools(repeat), generate)
    texts = ["7"] if name in ("Llama-3.1", "gpt-oss") else ["7", "8"]
    assert replies(outcome) == [text * 2 for text in texts] * 2
    calls = [{"function": {"name": "repeat", "arguments": {"text": t, "times": 2}}} for t in texts]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    if "hm" in CALLS[name]:
        turn |= {"reasoning_content": "hm", "thinking": "hm"}
    round_ = [turn, *({"role": "tool", "content": text * 2} for text in texts)]
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(model.folder)
    expected = reference.apply_chat_template(
        [user("Hi"), *round_, *round_],
        tools=[get_json_schema(repeat)],
        add_generation_prompt=True,
        return_dict=False,
    )
    assert model.text(generate.calls[-1]) == model.text(expected)
    assert generate.calls[-1] == expected
    assert len(outcome.lines) == 1
    assert outcome.messages[1]["tool_calls"][0]["function"] == calls[0]["function"]


@pytest.mark.parametrize("name", CALLS)
def test_a_new_line_writes_earlier_calls_as_the_model_did(real, name):
    model = real(name)
    generate = model.script(CALLS[name], end="")

    def agent(episode):
        turn = episode.chat([user("A")], [repeat])
        results = [{"role": "tool", "content": "r"} for _ in turn["tool_calls"]]
        episode.chat([user("A"), turn, *results], [repeat])
        episode.chat([user("B"), turn, *results], [repeat])

    assert len(model.run(own(agent), generate).lines) == 2
    _, continued, fresh = generate.calls
    changed = [(a, b) for a, b in zip(continued, fresh, strict=True) if a != b]
    assert changed == [(model.id_of("A"), model.id_of("B"))]


def test_replies_keep_the_order_of_the_calls_when_the_first_ends_last(real):
    second_ran = threading.Event()

    def race(first: bool) -> str:
        """Races."""
        if first:
            return "A" if second_ran.wait(30) else "not side by side"
        second_ran.set()
        return "B"

    model = real("Qwen2.5")
    generate = model.script(call("race", first=True) + call("race", first=False), "ok")
    both = "<tool_response>\nA\n</tool_response>\n<tool_response>\nB\n</tool_response>"
    assert model.inserted(model.run(with_tools(race), generate)) == [CHATML.format(both)]


@pytest.mark.parametrize(
    ("name", "between"),
    [
        ("gemma-3", GEMMA.format("<tool_response>\n77\n</tool_response>")),
        ("Qwen2.5-VL", "\n<|im_start|>tool\n77<|im_end|>\n<|im_start|>assistant\n"),
        (
            "DeepSeek-R1-Distill",
            "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>77<｜tool▁output▁end｜>"
            "<｜tool▁outputs▁end｜>",
        ),
    ],
)
def test_a_template_without_calls_needs_a_named_format(real, name, between):
    model = real(name)
    tool = f"{__file__}:repeat"
    with pytest.raises(InputError, match=r"rollout\.tool_format=hermes"):
        model.run(None, None, tools=tool)
    answer = ANSWERS[name][0]
    generate = model.script(answer.replace("buzz", HERMES.format(7)), answer, end="")
    assert model.inserted(model.run(None, generate, tools=tool, tool_format="hermes")) == [between]


@pytest.mark.parametrize(
    ("name", "end", "added"),
    [
        ("GLM-4.5", "<|observation|>", "<|user|>"),  # the wrong role's marker
        ("Qwen2.5", "<|endoftext|>", END),  # no end of a turn
        ("gemma-3", "<eos>", "<end_of_turn>"),
        ("Llama-3.1", "<|eom_id|>", ""),  # the template's other end of a turn
        ("Qwen2.5", "</search>", END),  # a stop string
        ("gpt-oss", "", "<|end|>"),  # cut short
    ],
)
def test_an_unusual_end_stays_and_the_template_completes_it(real, name, end, added):
    model = real(name)
    outcome = model.run(saying("OBS"), model.script("buzz", end=end))
    assert model.inserted(outcome) == [added + ANSWERS[name][1].format("OBS")]
    assert outcome.lines[0].turns[0].ids == model.sampled("buzz" + end)


def test_the_templates_arguments_reach_later_turns(real):
    model = real("Qwen3")
    data = Data(template_kwargs={"enable_thinking": False}, system_prompt="Be brief.")
    outcome = model.run(saying("OBS"), model.script("buzz"), data=data)
    assert model.inserted(outcome) == [CHATML.format("OBS") + "<think>\n\n</think>\n\n"]
    assert outcome.messages[-1] == {"role": "assistant", "content": "buzz"}


@pytest.mark.parametrize("ending", ["\n</think>\n\nNo.", ""])
def test_a_call_inside_thinking_is_no_call(real, ending):
    model = real("Qwen3.5")
    outcome = model.run(with_tools(repeat), model.script(QWEN_XML.format(7) + ending))
    assert outcome.counts == {"turns": 1}


def test_gpt_oss_may_name_the_function_after_the_channel(real):
    model = real("gpt-oss")
    text = (
        "<|channel|>commentary to=functions.repeat <|constrain|>json<|message|>"
        '{"text": "a", "times": 3}<|call|>'
    )
    generate = model.script(text, ANSWERS["gpt-oss"][0], end="")
    assert replies(model.run(with_tools(repeat), generate)) == ["aaa"]


@pytest.mark.parametrize("name", STOPS)
@settings(max_examples=6)
@given(data=st.data())
def test_markers_in_an_observation_stay_text(real, name, data):
    model = real(name)
    parts = st.sampled_from([*model.tokenizer.markers, "<", "|>", "é"])
    text = f"a{''.join(data.draw(st.lists(parts, min_size=1, max_size=6)))}b"
    answer, between = ANSWERS[name]
    outcome = model.run(saying(text), model.script(answer, end=""))
    before, after = between.split("{}")
    letters = [token for letter in text for token in model.sampled(letter)]
    (line,) = outcome.lines
    inserted = line.response_ids[line.spans[0][1] : line.spans[1][0]]
    assert inserted == model.sampled(before) + letters + model.sampled(after)
