import json
import os
import time
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from megarl.config.load import load_config
from megarl.data.store import made_once
from megarl.data.tokenizer import Tokenizer
from megarl.errors import InputError
from megarl.inputs import load_prompts
from megarl.rewards.scorer import Scorer
from tests.support.processes import launch

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<u>{{ m.content }}{% endfor %}>"
)


def byte_tokenizer(folder, template=None):
    """A token is a byte, so lengths can be counted by hand. The template adds four."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"eos_token_id": 0}')
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_tokenizer(tmp_path_factory.mktemp("tokenizer"), TEMPLATE)


@pytest.fixture(scope="module")
def load(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("prompts")

    def load(*files, vocab=256, tokenizer=tokenizer, **data):
        """A file is a path, or a list of prompts or whole records."""
        paths = [f if isinstance(f, Path) else folder / f"{i}.jsonl" for i, f in enumerate(files)]
        for path, rows in zip(paths, files, strict=True):
            if path != rows:
                records = [r if isinstance(r, dict) else {"prompt": r, "answer": 1} for r in rows]
                path.write_text("".join(json.dumps(record) + "\n" for record in records))
        config = load_config("tiny", []).replace(data={"train": list(map(str, paths))} | data)
        return load_prompts(config, "train", tokenizer, vocab, Scorer(config.reward))

    return load


_PROMPT = st.builds(str.__mul__, st.sampled_from("aé雪"), st.integers(1, 45))


@given(st.lists(st.lists(_PROMPT, min_size=1, max_size=5), min_size=1, max_size=3))
def test_exactly_the_overlong_prompts_are_dropped(load, tokenizer, files):
    files[-1].append("a")
    texts = [text for file in files for text in file]
    kept = [f"<u>{text}>" for text in texts if len(text.encode()) + 4 <= 40]
    prompts, notes = load(*files, max_prompt_tokens=40)
    assert [tokenizer.decode(prompt.ids) for prompt in prompts] == kept
    assert (len(prompts), prompts[-1].row.prompt) == (len(kept), "a")
    dropped = len(texts) - len(kept)
    assert [note.split(" prompts")[0] for note in notes] == [f"{dropped} of {len(texts)}"][:dropped]


@pytest.mark.parametrize(
    ("rule", "left"), [("start", "defgh"), ("end", "abcde"), ("middle", "abfgh")]
)
def test_cutting(load, tokenizer, rule, left):
    settings = {"max_prompt_tokens": 5, "overlong": f"cut_{rule}", "template": "none"}
    prompts, (note,) = load(["vwxyz", "abcdefgh"], **settings)
    assert [tokenizer.decode(prompt.ids) for prompt in prompts] == ["vwxyz", left]
    assert note.startswith("1 of 2 prompts") and note.endswith(f"were cut at the {rule}")


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ("b" * 9, {"overlong": "refuse", "max_prompt_tokens": 12}, "has 13 tokens, over"),
        ("é", {"vocab": 100}, r"has token \d+, and the model has only 100"),
        ([{"role": "tool", "content": "a"}], {}, "template refuses it: no tools"),
        ({"prompt": "a"}, {}, 'has no "answer"'),
        ({"prompt": "a", "answer": 1, "data_source": "poems"}, {}, "no built-in reward"),
    ],
)
def test_a_bad_row_is_refused_at_start_up(load, row, settings, message):
    with pytest.raises(InputError, match=rf"1\.jsonl, line 3.*{message}"):
        load(["a"], ["a", "a", row, "a"], **settings)


@pytest.mark.parametrize("tests", ['{"functional": ', '{"unknown": 1}', "assert f()"])
def test_every_code_row_is_checked(load, tests):
    good = {"prompt": "a", "data_source": "code", "answer": '{"functional": "assert f()"}'}
    with pytest.raises(InputError, match=r"0\.jsonl, line 3"):
        load([good, good, good | {"answer": tests}])


def test_a_template_that_repeats_the_prompt(load, tmp_path):
    twice = byte_tokenizer(tmp_path, "<u>{{ messages[0].content * 2 }}")
    assert len(load(["a" * 48, "a" * 49], max_prompt_tokens=100, tokenizer=twice)[0]) == 1


def test_nothing_left_is_refused(load):
    with pytest.raises(InputError, match=r"1 of 1 prompts .* Raise data\.max_prompt_tokens"):
        load(["abc"], max_prompt_tokens=6)


def test_repeated_rows_stay_apart(load):
    row = {"prompt": "a", "answer": 1, "extra_info": {"index": 0}}
    places = [Path(prompt.row.where).name for prompt in load([row, row], [row, row])[0]]
    assert places == [f"{file}.jsonl, line {line}" for file in (0, 1) for line in (1, 2)]


def test_rows_that_were_hardly_meant_are_pointed_out(load):
    answered = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "1"}]
    areal = {"prompt": "a", "query_id": "q", "solutions": ["1"]}
    rows = ["a", answered, areal, *[{"prompt": "a", "answer": " "}] * 2]
    notes = load(rows)[1]
    expected = [("1 prompt(s) end with", 2), ("template=none", 3), ("2 prompt(s) have an empty", 4)]
    for note, (words, line) in zip(notes, expected, strict=True):
        assert words in note and f"line {line}" in note
    assert len(load(rows, template="none")[1]) == 2


def test_the_cache_follows_the_file_the_tokenizer_and_the_settings(load, tmp_path):
    assert len(load(["a", "bbb"], max_prompt_tokens=5)[0]) == 1
    assert len(load(["a", "bbb"], max_prompt_tokens=7)[0]) == 2
    assert len(load(["a", "bbb"], max_prompt_tokens=5, template="none")[0]) == 2
    assert len(load(["a", "bbb"], max_prompt_tokens=5, tokenizer=byte_tokenizer(tmp_path))[0]) == 2
    assert load(["c", "bbb"], max_prompt_tokens=5)[0][0].row.prompt == "c"


def _ask(log):
    def write(folder):
        with log.open("a") as file:
            file.write("made\n")
        (folder / "by").write_text(os.environ["RANK"])
        time.sleep(0.5)  # for the others to arrive

    print((made_once("test", str(log), write) / "by").read_text(), flush=True)


def test_one_rank_does_the_work_for_all(tmp_path):
    done = launch(3, _ask, tmp_path / "log")
    assert list(Counter("".join(done.stdout.split())).values()) == [3], done.stderr
    assert (tmp_path / "log").read_text() == "made\n"


@pytest.mark.parametrize(
    ("name", "count", "source", "first"),
    [
        ("math/gsm8k_train.jsonl.gz", 7473, "default", "#### 72"),
        ("math/gsm8k_test.jsonl.gz", 1319, "default", "#### 18"),
        ("math/math500.jsonl.gz", 500, "default", r"\left( 3, \frac{\pi}{2} \right)"),
        ("math/aime24.jsonl.gz", 30, "default", "204"),
        ("code/humaneval.jsonl.gz", 164, "code", "check(has_close_elements)"),
        ("code/mbpp_sanitized.json.gz", 427, "code", '{"functional": "assert set(similar'),
        ("verl/dsr_sub.parquet", 1209, "deepscaler", r"\frac{3}{7}"),
        ("verl/pi1_r128.parquet", 128, "deepscaler", "12.8"),
        ("verl/aime24.parquet", 30, "test-math-aime24", "204"),
        ("areal/math.jsonl.gz", 10, "areal/math", "boxed{37}"),
        ("areal/code.jsonl.gz", 5, "areal/code", '{"inputs": ["2 3 3'),
    ],
)
def test_published_files_load_as_they_are(load, shared_data, name, count, source, first):
    prompts, _ = load(shared_data / name, max_prompt_tokens=8192)
    assert (len(prompts), prompts[-1].row.data_source) == (count, source)
    assert first in str(prompts[0].row.ground_truth)


def test_each_files_size_leaves_its_dropped_prompts_out(load):
    long = "x" * 40
    prompts, _ = load([long, "a", "b", long], [long], [long, "c"], max_prompt_tokens=20)
    assert prompts.file_sizes == [2, 0, 1]
