"""From a row of a file to the text that the model sees, against transformers and by hand."""

import json
import re
import time

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from megarl.cli import app
from megarl.config.load import load_config
from megarl.config.reward import Reward
from megarl.data.image import Image
from megarl.data.prompts import rows_digest
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.inputs import load_prompts
from megarl.rewards.scorer import Scorer
from tests.support.images import picture
from tests.test_inputs import byte_tokenizer

TURNS = (
    "{% if tools %}<|t|>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>OPENING{% endif %}"
)
OWN = {
    "switch": TURNS.replace("OPENING", "{% if enable_thinking is false %}</think>{% endif %}"),
    "opened": TURNS.replace("OPENING", "<think>\n"),
    "dated": "{{ strftime_now('%d') }}" + TURNS.replace("OPENING", ""),
    "cites": "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + TURNS,
    "users": "{% for m in messages if m.role == 'user' %}<|user|>{{ m.content }}{% endfor %}<|a|>",
    "none": None,
}
WITH_TOOLS = ["switch", "GLM-4.5", "Llama-3.1", "Qwen2.5", "Qwen3", "Qwen3.5", "gpt-oss"]
ALL = [*WITH_TOOLS, "opened", "DeepSeek-R1-Distill", "Qwen2.5-VL", "gemma-3"]
PICTURE = Image(picture(4, 4)).url
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "5 + 6?"}
ASKED = "<|user|>5 + 6?<|end|><|assistant|>"


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "integer"}}}
    function = {"name": name, "description": "Helps.", "parameters": parameters}
    return {"type": "function", "function": function}


def said(text):
    return {"role": "assistant", "content": text}


def call(arguments, content=None):
    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    return said(content) | {"tool_calls": calls}


TOOLS = [tool("add", "a"), tool("negate", "b")]


class Model:
    """A template over a tokenizer of bytes."""

    def __init__(self, folder, template):
        self.folder = folder
        self.tokenizer = byte_tokenizer(folder, template)

    def load(self, *records, suffix="jsonl", **data):
        records = [{"prompt": USER["content"], "answer": "11"} | record for record in records]
        path = self.folder / f"rows.{suffix}"
        if suffix == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        data = {"train": [str(path)], "max_prompt_tokens": 4096} | data
        config = load_config("tiny", []).replace(data=data)
        return load_prompts(config, "train", self.tokenizer, 256, Scorer(config.reward))

    def text(self, record, **options):
        return self.tokenizer.decode(self.load(record, **options)[0][0].ids)

    def reference(self, messages, **options):
        library = transformers.PreTrainedTokenizerFast.from_pretrained(self.folder)
        options.setdefault("add_generation_prompt", "continue_final_message" not in options)
        return library.apply_chat_template(messages, tokenize=False, **options)


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    made = {}

    def model(name):
        if name not in made:
            template = OWN.get(name)
            if name not in OWN:
                folder = request.getfixturevalue("shared_data") / "chat_templates"
                template = (folder / f"{name}.jinja").read_text()
            folder = tmp_path_factory.mktemp(name)
            if name not in OWN:
                tokens = {"bos_token": "^", "eos_token": "$"}
                (folder / "special_tokens_map.json").write_text(json.dumps(tokens))
            made[name] = Model(folder, template)
        return made[name]

    return model


@pytest.mark.parametrize("name", ALL)
def test_every_way_to_write_a_chat_gives_transformers_text(model, name):
    model = model(name)
    expected = model.reference([SYSTEM, USER])
    parts = [{"type": "text", "text": "5 + "}, {"type": "text", "text": "6?", "image": None}]
    prompts, notes = model.load(
        {"prompt": [SYSTEM, USER], "images": []},
        {"System Prompt": "Be brief."},
        {"prompt": [SYSTEM, USER], "system": "Be brief."},
        {"prompt": [SYSTEM, USER | {"content": parts, "tool_calls": None}], "tools": None},
        {"prompt": expected},
        {"prompt": [USER | {"content": expected}]},
    )
    assert [model.tokenizer.decode_prompt(prompt.ids) for prompt in prompts] == [expected] * 6
    assert len({prompt.row.opening for prompt in prompts}) == 1
    assert notes == []
    (prompt,) = model.load({}, system_prompt="Be brief.")[0]
    assert model.tokenizer.decode_prompt(prompt.ids) == expected


@pytest.mark.parametrize("name", ALL)
def test_a_last_assistant_message_is_continued(model, name):
    model = model(name)
    chat = [USER, said("First,")]
    (prompt,), (note,) = model.load({"prompt": chat})
    expected = model.reference(chat, continue_final_message=True)
    assert model.tokenizer.decode_prompt(prompt.ids) == expected
    assert prompt.row.opening.endswith("First,") and "5 + 6" not in prompt.row.opening
    assert "which the model continues" in note


@pytest.mark.parametrize("name", ["opened", "Qwen3", "Qwen3.5", "GLM-4.5", "DeepSeek-R1-Distill"])
@pytest.mark.parametrize("prefill", ["<think>\nHmm", "<think>\nEasy.\n</think>\n\nIt is"])
def test_a_prefill_keeps_its_thinking(model, name, prefill):
    (prompt,), _ = model(name).load({"prompt": [USER, said(prefill)]})
    text = model(name).tokenizer.decode(prompt.ids)
    assert text.endswith(prefill) and text.count("<think>") == 1
    assert prompt.row.opening.lstrip() == prefill


@pytest.mark.parametrize(
    ("name", "thinking", "opening"),
    [
        ("opened", True, "<think>"),
        ("DeepSeek-R1-Distill", True, "<think>"),
        ("Qwen3", True, ""),
        ("Qwen3", False, "<think>\n\n</think>"),
        ("GLM-4.5", False, "<think></think>"),
        ("switch", False, "</think>"),
    ],
)
def test_the_thinking_switch_and_the_opening(model, name, thinking, opening):
    model = model(name)
    kwargs = {"enable_thinking": thinking}
    opposite = {"enable_thinking": not thinking}
    own = [{"chat_template_kwargs": json.dumps(kwargs)}, {"enable_thinking": str(thinking)}]
    by_rows, _ = model.load(*own, template_kwargs=opposite)
    by_setting, _ = model.load({"prompt": "5 + 6?"}, template_kwargs=kwargs)
    for prompt in (*by_rows, *by_setting):
        assert model.tokenizer.decode_prompt(prompt.ids) == model.reference([USER], **kwargs)
        assert prompt.row.opening.strip() == opening


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("as_text", [False, True])
def test_tools_and_earlier_calls(model, name, suffix, as_text):
    """Parquet pads the tools and the messages with each other's fields."""
    model = model(name)
    written = json.dumps if as_text else lambda value: value
    result = {"role": "tool", "content": "11"}
    record = {"prompt": [USER, call(written({"a": 5})), result], "tools": written(TOOLS)}
    (prompt,), notes = model.load(record, suffix=suffix)
    expected = model.reference([USER, call({"a": 5}, ""), result], tools=TOOLS)
    assert (model.tokenizer.decode_prompt(prompt.ids), notes) == (expected, [])


@pytest.mark.parametrize(
    ("name", "record", "expected"),
    [
        ("switch", {"history": [["a", "b"]]}, "<|user|>a<|end|><|assistant|>b<|end|>" + ASKED),
        ("switch", {"prompt": [USER, said("")]}, ASKED),
        ("switch", {"documents": [{"title": "Sums", "text": "5 + 6"}]}, ASKED),
        ("cites", {"documents": [{"text": "Sums"}]}, f"[Sums]{ASKED}OPENING"),
        ("none", {"system": "Be brief."}, "Be brief.\n5 + 6?"),
    ],
)
def test_texts_by_hand(model, name, record, expected):
    assert model(name).text(record) == expected


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("switch", {"images": [PICTURE]}, "this model can't see images"),
        ("switch", {"Image 2": {"bytes": None, "path": "a.png"}}, '"Image 2", and the model'),
        ("switch", {"video_url": "a.mp4"}, '"video_url", and the model'),
        ("switch", {"prompt": [USER | {"content": [{"type": "input_audio"}]}]}, "can't see"),
        ("switch", {"prompt": [USER | {"videos": ["a.mp4"]}]}, '"videos" in a message'),
        ("switch", {"documents": [{"text": "Sums"}]}, 'leaves out its "documents"'),
        ("switch", {"documents": ["Sums"]}, '"documents" must be a list like'),
        ("switch", {"tools": ["python"]}, "must be a list of JSON schemas"),
        ("switch", {"prompt": [SYSTEM, USER], "system": "Be long."}, "and they differ"),
        ("switch", {"prompt": [SYSTEM, USER | {"content": ASKED}]}, "the template twice"),
        ("switch", {"prompt": ASKED, "system": "Be brief."}, "can't be given a system prompt"),
        ("switch", {"prompt": ASKED, "tools": TOOLS}, "can't be given tools"),
        ("switch", {"prompt": [USER, call({})]}, "ends with a tool call"),
        ("switch", {"prompt": [USER, call("{a"), USER]}, "arguments that are not JSON"),
        ("switch", {"template_kwargs": {"enable_thinkng": False}}, "Did you mean enable_thinking"),
        ("switch", {"template_kwargs": {"enable_thinking": "false"}}, "without quotes"),
        ("switch", {"template_kwargs": {"add_generation_prompt": False}}, "Remove it"),
        ("users", {"system": "Be brief."}, "leaves out its system message"),
        ("users", {"tools": TOOLS}, 'leaves out its "tools"'),
        ("gemma-3", {"tools": TOOLS}, 'leaves out its "tools"'),
        ("none", {"tools": TOOLS}, "no chat template to write them"),
        ("none", {"documents": [{"text": "Sums"}]}, "no chat template to write them"),
    ],
)
def test_what_the_model_would_miss_is_refused_at_start_up(model, name, record, message):
    with pytest.raises(InputError, match=f"line 3.*{re.escape(message)}"):
        model(name).load({}, {"prompt": [SYSTEM, USER] if name != "users" else "a"}, record)


@pytest.mark.parametrize(
    ("name", "record", "data", "words"),
    [
        ("opened", {}, {"template_kwargs": {"enable_thinking": False}}, "doesn't read"),
        ("switch", {}, {"template_kwargs": {"m": 1}}, "doesn't read"),  # a loop's variable
        ("none", {}, {"template_kwargs": {"enable_thinking": False}}, "does nothing"),
        ("switch", {"prompt": ASKED}, {"template_kwargs": {"a": 1}}, "does nothing"),
        ("switch", {"system": "A"}, {"system_prompt": "B"}, "the place of data.system_prompt"),
        ("switch", {"choices": ["10", "11"]}, {}, '"choices" that the model doesn\'t see'),
        ("switch", {"prompt": "<|im_start|>user\n5 + 6?"}, {}, "have <|im_start|> in their text"),
        ("switch", {"prompt": [USER | {"content": "Is <|user|> a word?"}]}, {}, "have <|user|>"),
        ("users", {"prompt": [USER, call({}), USER]}, {}, 'have "tool_calls"'),
    ],
)
def test_lesser_losses_are_noted(model, name, record, data, words):
    (note,) = model(name).load(record, record, **data)[1]
    assert note.startswith("2 prompt(s)") and words in note and "line 1" in note


_LENGTHS = st.tuples(st.integers(1, 120), st.integers(0, 120), st.integers(0, 120), st.booleans())


@given(st.lists(_LENGTHS, min_size=1, max_size=4), st.integers(0, 120))
def test_all_that_the_template_writes_counts_towards_the_limit(model, rows, default):
    records = [{"prompt": "a", "system": "s"}]
    lengths = [len("<|system|>s<|end|><|user|>a<|end|><|assistant|>")]
    for text, system, name, has_tools in rows:
        tools = [{"name": "f" * (name + 1)}] * has_tools
        records.append({"prompt": "a" * text, "system": "s" * system, "tools": tools})
        length = len("<|user|><|end|><|assistant|>") + text
        if system or default:
            length += len("<|system|><|end|>") + (system or default)
        lengths.append(length + has_tools * len("<|t|>" + json.dumps(tools)))
    prompts, _ = model("switch").load(*records, system_prompt="d" * default, max_prompt_tokens=150)
    assert [len(prompt.ids) for prompt in prompts] == [n for n in lengths if n <= 150]


def test_the_date_is_fixed_for_a_run_and_is_no_part_of_the_rows(tmp_path, monkeypatch):
    def start(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()
        return Model(tmp_path, OWN["dated"]).load({})[0]

    try:
        west = start("WEST+12")
        before = west[0].ids.tolist()
        east = start("EAST-14")
        assert west[0].ids.tolist() == before != east[0].ids.tolist()
    finally:
        monkeypatch.undo()
        time.tzset()
    assert rows_digest(west) == rows_digest(east)
    assert rows_digest(west) != rows_digest(Model(tmp_path, OWN["dated"]).load({"system": "A"})[0])


def test_any_change_to_any_row_changes_the_digest(model):
    changes = [
        {},
        {"answer": "12"},
        {"prompt": "5 + 7?"},
        {"prompt": [SYSTEM, USER]},
        {"prompt": [SYSTEM | {"role": "user"}, USER]},
        {"prompt": [USER, call({"a": 1}), USER]},
        {"prompt": [USER, call({"a": 2}), USER]},
        {"data_source": "math_dapo"},
        {"extra_info": {"level": 1}},
        {"tools": TOOLS},
        {"enable_thinking": False},
    ]
    digests = {rows_digest(model("switch").load(*[{}] * 301, row)[0]) for row in changes}
    assert len(digests) == len(changes)


@pytest.mark.parametrize(
    ("name", "prompt", "response", "reward"),
    [
        ("switch", [USER], r"<think>\boxed{11}? No</think>", 0),
        ("switch", [USER], r"<think>Easy</think>\boxed{11}", 1),
        ("opened", [USER], r"\boxed{11}? No", 0),
        ("opened", [USER], r"Easy</think>\boxed{11}", 1),
        ("switch", [USER, said(r"It is \boxed{1")], "1}", 1),
        ("switch", [USER | {"content": "What is <think>?"}], r"\boxed{11}", 1),
    ],
)
def test_the_reward_reads_the_whole_turn(tmp_path, name, prompt, response, reward):
    model = Model(tmp_path, OWN[name])
    library = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path, eos_token="<|end|>")
    library.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    library.save_pretrained(tmp_path)
    text = Tokenizer(tmp_path).decode_response(library.encode(response + "<|end|>"))
    assert text == response
    (loaded,), _ = model.load({"prompt": prompt})
    assert Scorer(Reward()).score(loaded.row, text).value == reward


def test_the_data_command_takes_the_settings(model):
    model = model("switch")
    model.load({})
    options = ["--system-prompt", "A", "--template-kwargs", "{enable_thinking: false, mood: 1}"]
    command = ["data", str(model.folder / "rows.jsonl"), "--model", str(model.folder), "--json"]
    report = json.loads(CliRunner().invoke(app, command + options, catch_exceptions=False).stdout)
    assert report["rendered"] == f"<|system|>A<|end|>{ASKED}</think>"
    assert "argument mood" in report["notes"][0]
