"""From a row to the tokens that supervised fine-tuning trains, by hand and against transformers."""

import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from megarl.cli import app
from megarl.config.load import load_config
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.locations import model_folder
from megarl.supervised import demonstrator_of, load_demonstrations

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DEEPSEEK_END = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# The tokens at which each model's generation stops. The first is its EOS.
STOPS = {
    "chatml": ["<|im_end|>"],
    "Qwen2.5": ["<|im_end|>"],
    "Qwen2.5-VL": ["<|im_end|>"],
    "Qwen3": ["<|im_end|>"],
    "Qwen3.5": ["<|im_end|>"],
    "Llama-3.1": ["<|eot_id|>", "<|eom_id|>"],
    "gemma-3": ["<eos>", "<end_of_turn>"],
    "GLM-4.5": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gpt-oss": ["<|return|>", "<|call|>"],
    "DeepSeek-R1-Distill": [DEEPSEEK_END],
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "F.", "parameters": SCHEMA}}]
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}


def user(text):
    return {"role": "user", "content": text}


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


class Model:
    """A template over a tokenizer of bytes and stop tokens."""

    def __init__(self, folder, template, stops, special=("<|end|>",)):
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocab = {letter: number for number, letter in enumerate(letters)}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        inner.add_special_tokens([*stops, *special])
        inner.save(str(folder / "tokenizer.json"))
        settings = {"chat_template": template, "eos_token": stops[0], "bos_token": ""}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        ids = [inner.token_to_id(stop) for stop in stops]
        (folder / "config.json").write_text(json.dumps({"eos_token_id": ids}))
        self.folder = folder
        self.tokenizer = Tokenizer(folder)

    def load(self, *records, settings=()):
        """Each kept row's samples. The notes go to `self.notes`."""
        path = self.folder / "chats.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        config = load_config("tiny", ["algorithm.name=sft", "data.max_prompt_tokens=9999"])
        config = config.replace(data=dict(settings))
        rows, self.notes = load_demonstrations(config, "train", [str(path)], self.tokenizer, 999)
        return [demonstrator_of(config, self.tokenizer).samples(prompt.row) for prompt in rows]

    def trained(self, record, **settings):
        """The texts of the trained spans, in a list for each sequence."""
        (samples,) = self.load(record, settings=settings)
        decode = self.tokenizer.decode_prompt
        return [[decode(s.response_ids[start:end]) for start, end in s.spans] for s in samples]


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("chatml"), CHATML, STOPS["chatml"])


@pytest.fixture
def real(shared_data, tmp_path):
    def model(name):
        template = (shared_data / "chat_templates" / f"{name}.jinja").read_text()
        return Model(tmp_path, template, STOPS[name])

    return model


def assert_prompts_are_generations(model, record, messages):
    """Before each trained span lies what transformers would prompt that turn with."""
    plain = transformers.PreTrainedTokenizerFast.from_pretrained(model.folder)
    options = {"tools": record.get("tools"), "add_generation_prompt": True, "return_dict": False}
    expected = [
        plain.apply_chat_template(messages[:place], **options)
        for place, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    (samples,) = model.load(record)
    found = [[*s.prompt_ids, *s.response_ids[:start]] for s in samples for start, _ in s.spans]
    assert found == expected


PLAIN = {
    "Qwen2.5": [["A<|im_end|>", "B<|im_end|>"]],
    "Qwen2.5-VL": [["A<|im_end|>", "B<|im_end|>"]],
    "Llama-3.1": [["A<|eot_id|>", "B<|eot_id|>"]],
    "gemma-3": [["A<end_of_turn>", "B<end_of_turn>"]],
    "GLM-4.5": [["\n<think></think>\nA<|user|>", "\n<think></think>\nB<|user|>"]],
    "Qwen3": [[f"<think>\n\n</think>\n\n{text}<|im_end|>"] for text in "AB"],
    "Qwen3.5": [[f"\n</think>\n\n{text}<|im_end|>"] for text in "AB"],
    "gpt-oss": [[f"<|channel|>final<|message|>{text}<|return|>"] for text in "AB"],
    "DeepSeek-R1-Distill": [[f"\n</think>\n\n{text}{DEEPSEEK_END}"] for text in "AB"],
}


@pytest.mark.parametrize("name", PLAIN)
def test_two_turns_in_each_real_template(real, name):
    model = real(name)
    messages = [{"role": "system", "content": "S"}, user("a"), said("A"), user("b"), said("B")]
    assert model.trained({"messages": messages}) == PLAIN[name]
    assert len(model.notes) == (len(PLAIN[name]) > 1)
    assert_prompts_are_generations(model, {"messages": messages}, messages)


THOUGHTS = {
    "Qwen3": "<think>\nhm {0}\n</think>\n\n{0}<|im_end|>",
    "Qwen3.5": "hm {0}\n</think>\n\n{0}<|im_end|>",
    "GLM-4.5": "\n<think>hm {0}</think>\n{0}<|user|>",
    "DeepSeek-R1-Distill": "hm {0}\n</think>\n\n{0}" + DEEPSEEK_END,
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_thinking_that_the_history_drops_is_still_trained(real, name):
    model = real(name)
    inline = [said(f"<think>\nhm {text}\n</think>\n\n{text}") for text in "AB"]
    apart = [said(text, reasoning_content=f"hm {text}") for text in "AB"]
    for first, second in (inline, apart):
        messages = [user("a"), first, user("b"), second]
        expected = [[THOUGHTS[name].format(text)] for text in "AB"]
        assert model.trained({"messages": messages}) == expected
        assert_prompts_are_generations(model, {"messages": messages}, messages)


HERMES = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>'
CALLS = {  # the field for thinking, and what is trained
    "Qwen2.5": (None, [[HERMES, "B<|im_end|>"]]),
    "Llama-3.1": (None, [['{"name": "f", "parameters": {"a": 1}}<|eot_id|>', "B<|eot_id|>"]]),
    "Qwen3": (
        "reasoning_content",
        [["<think>\nhm\n</think>\n\n" + HERMES, "<think>\nhm\n</think>\n\nB<|im_end|>"]],
    ),
    "Qwen3.5": (
        "reasoning_content",
        [
            [
                "hm\n</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n"
                "</function>\n</tool_call><|im_end|>",
                "hm\n</think>\n\nB<|im_end|>",
            ]
        ],
    ),
    "GLM-4.5": (
        "reasoning_content",
        [
            [
                "\n<think>hm</think>\n<tool_call>f\n<arg_key>a</arg_key>\n"
                "<arg_value>1</arg_value>\n</tool_call><|observation|>",
                "\n<think>hm</think>\nB<|user|>",
            ]
        ],
    ),
    "gpt-oss": (
        "thinking",
        [
            [
                "<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.f"
                '<|channel|>commentary json<|message|>{"a": 1}<|call|>',
                "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
                "<|channel|>final<|message|>B<|return|>",
            ]
        ],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_is_trained_and_its_result_is_not(real, name):
    model = real(name)
    field, expected = CALLS[name]
    thought = {field: "hm"} if field else {}
    result = {"role": "tool", "content": "2"}
    messages = [user("a"), said("", tool_calls=[CALL], **thought), result, said("B", **thought)]
    record = {"messages": messages, "tools": TOOLS}
    assert model.trained(record) == expected
    assert_prompts_are_generations(model, record, messages)
    assert model.trained(record | {"messages": messages[:3]}) == [expected[0][:1]]


@pytest.mark.parametrize(
    ("name", "message", "settings", "problem"),
    [
        ("DeepSeek-R1-Distill", said("", tool_calls=[CALL]), {}, "leaves out its call of f"),
        ("gemma-3", said("if so", tool_calls=[CALL]), {}, "leaves out its call of f"),
        ("Qwen2.5", said("A", reasoning_content="A"), {}, "leaves out the thinking"),
        ("Qwen3", said("<think>hm</think>A"), {"enable_thinking": False}, "turns thinking off"),
    ],
)
def test_what_a_template_would_lose_is_refused(real, name, message, settings, problem):
    with pytest.raises(InputError, match=f"line 1: .*{problem}"):
        real(name).trained({"messages": [user("a"), message]}, template_kwargs=settings)


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "response": "A"},
        {"prompt": [user("a")], "completion": [said("A")]},
        {"instruction": "a", "output": "A"},
        {"prompt": "a", "messages": [user("a"), said("A")]},
        {"messages": [user("a"), said("A")], "response": "A"},
        {"messages": [user("a"), said("A"), user("unanswered")]},
        {"prompt": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", "response": "A"},
    ],
)
def test_the_forms_of_a_row_give_one_sample(chatml, record):
    ((sample,),) = chatml.load(record)
    decode = chatml.tokenizer.decode_prompt
    assert decode(sample.prompt_ids) == "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    assert decode(sample.response_ids[sample.mask]) == "A<|im_end|>"
    assert not chatml.notes


def test_turns_that_are_only_read(chatml):
    chat = [user("a"), said("A"), user("b")]
    weightless = [user("a"), said("A", weight=0), user("b"), said("B")]
    greeted = [said("Hello"), user("b"), said("B")]
    for record in (
        {"prompt": chat, "response": "B"},
        {"messages": weightless},
        {"prompt": greeted},
    ):
        assert chatml.trained(record) == [["B<|im_end|>"]]
    assert chatml.trained({"question": "a", "answer": 7}, response_key="answer") == [
        ["7<|im_end|>"]
    ]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"prompt": "a", "answer": "A"}, "has no response to learn"),
        ({"prompt": "a", "response": " "}, "has no response to learn"),
        ({"prompt": "a", "response": True}, '"response" must be text'),
        ({"messages": [user("a"), said("A", weight=0)]}, "has nothing to learn"),
        ({"messages": [user("a"), said("A", weight=0.5)]}, '"weight" must be 0'),
        ({"messages": [user("a"), said("A"), said("B")]}, "two messages of the assistant"),
    ],
)
def test_a_row_that_cannot_be_learned_is_named(chatml, record, problem):
    with pytest.raises(InputError, match=f"line 2.*{problem}"):
        chatml.load({"prompt": "a", "response": "A"}, record)


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "雪", "<|im_end|>", "assistant\n"])).map("".join)


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_no_text_moves_the_spans(chatml, pairs):
    messages = [m for asked, reply in pairs for m in (user(f"?{asked}"), said(f"{reply}!"))]
    assert chatml.trained({"messages": messages}) == [[f"{a}!<|im_end|>" for _, a in pairs]]


def test_overlong_chats_are_dropped_cut_or_refused(chatml):
    """The prompt "a" has 42 tokens, and the limit is 50."""
    rows = [{"prompt": "a", "response": "A" * size} for size in (7, 8)]
    rows.append({"prompt": "a" * 9, "response": "A"})
    limit = {"max_prompt_tokens": 46}

    kept = chatml.load(*rows, settings=limit)
    assert [(len(s.response_ids), s.finish) for (s,) in kept] == [(8, "stop")]
    assert "2 of 3 chats" in chatml.notes[0]
    cut = chatml.load(*rows, settings=limit | {"overlong": "cut_end"})
    assert [(len(s.logprobs), s.finish) for (s,) in cut] == [(8, "stop"), (8, "length")]
    assert chatml.notes[0].endswith("1 were dropped, 1 were cut at the end")
    with pytest.raises(InputError, match="line 2 has over 50 tokens"):
        chatml.load(*rows, settings=limit | {"overlong": "refuse"})


def test_an_end_of_turn_that_is_no_stop_is_noted(tmp_path):
    base = Model(tmp_path, CHATML, ["<|endoftext|>"], special=["<|im_end|>"])
    assert base.trained({"prompt": "a", "response": "A"}) == [["A<|im_end|>"]]
    assert "end with <|im_end|>, at which generation doesn't stop" in base.notes[0]


def test_without_a_template_the_response_ends_with_eos(tmp_path):
    tiny = Model(tmp_path, None, ["<unused>"])
    tiny.tokenizer = Tokenizer(model_folder("builtin:tiny"))
    ((sample,),) = tiny.load({"prompt": "17", "response": "odd"})
    assert sample.prompt_ids.tolist() == tiny.tokenizer.encode("17")
    assert sample.response_ids.tolist() == [tiny.tokenizer.encode("odd")[-1], 2]


def test_the_data_command_shows_what_is_trained(chatml, tmp_path):
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": [user("a"), said("A"), user("b"), said("BB")]}))
    arguments = ["data", str(path), "--sft", f"--model={chatml.folder}"]
    report = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert report["trained"]["max"] == 5
    assert [piece["trained"] for piece in report["first"][0]] == [False, True, False, True]
    assert "trained     'BB<|im_end|>'" in CliRunner().invoke(app, arguments).stdout
