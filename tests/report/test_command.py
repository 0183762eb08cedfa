import json
import re
from html.parser import HTMLParser

import pytest

from megarl.errors import InputError
from megarl.report.page import page
from megarl.report.reading import read_run
from megarl.report.summary import Findings
from tests.report.written import step, write_run
from tests.support.processes import megarl, python, read_jsonl

MARKUP = '</pre><script>alert(1)</script><img src="x.png"> &amp; \x1b[31m'


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.names |= {tag, *dict(attrs)}

    def handle_data(self, data):
        self.text += data


def test_a_real_run_that_is_resumed_with_staleness(tmp_path):
    train = ["train", "tiny", f"run.dir={tmp_path}", "rollout.prompts_per_step=4", "data.val=[]"]
    assert "stale" not in megarl(*train, "run.steps=2").stdout.partition("step 1/2")[2]
    with (tmp_path / "timeline.jsonl").open("a") as file:  # as a kill would leave it
        file.write('{"step": 3, "lengths": [9, 9, 9, 9, 9]}\n{"step": 4, "len')
    assert "  stale " in megarl(*train, "run.steps=7", "rollout.max_staleness=1").stdout
    metrics, lines = (read_jsonl(tmp_path / f"{name}.jsonl") for name in ("metrics", "timeline"))
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6, 7]
    assert [line["step"] for line in lines if "launch" in line] == [1, 3]
    assert max(m["staleness/max"] for m in metrics) == 1
    assert all(sum(line["staleness"]) == 32 for line in lines)
    trained = sum(32 * m["response_length/mean"] for m in metrics)
    assert sum(m["perf/generated_tokens"] for m in metrics) == trained

    done = python("-X", "importtime", "-m", "megarl", "report", tmp_path, tmp_path, "--json")
    assert not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    assert "warning" not in done.stderr.replace("warnings", "")
    result = json.loads(done.stdout)
    assert result["runs"][0]["steady"] == {"first": 5, "last": 6, "count": 2, "warm": True}
    assert {part["seconds"] for part in result["comparison"]["parts"]} == {0}
    text = Parsed((tmp_path / "comparison.html").read_text()).text
    assert all(title in text for title in ("Timeline", "Staleness", "Engine occupancy", "Entropy"))


@pytest.mark.parametrize("steps", [1, 3000])
def test_the_page_is_small_and_self_contained_and_text_stays_text(steps, tmp_path):
    texts = [{"prompt": MARKUP, "response": MARKUP, "reward": 1, "finish": "stop"}]
    record = step(gen=1, train=1, **{f"val-core/{MARKUP}/acc/mean@1": 0.5, "actor/entropy": None})
    record["critic/score/mean"] = -3e38  # as in a run that diverges
    run = write_run(tmp_path / "<img>", [record] * steps, texts=texts, spans=[[MARKUP, 0, 1]])
    parsed = Parsed(html := page([Findings.of(run)], None))
    assert not parsed.names & {"script", "img", "link", "src", "href"}
    assert MARKUP.replace("\x1b", "\\x1b") in parsed.text
    assert len(html) < 100_000 and not re.search(r"\bnan\b|url\(", html)


def test_a_step_that_is_being_written_is_passed_over(tmp_path):
    write_run(tmp_path, [step(train=1)] * 3, launches={1: "a", 3: "b"})
    (file := tmp_path / "metrics.jsonl").write_text(file.read_text()[:-20])
    assert Findings.of(read_run(tmp_path)).step.last == 2


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", None, "no run directory"),
        ("config.yaml", "model: [", "config.yaml, line 1"),
        ("timeline.jsonl", None, "has no timeline.jsonl"),
        ("timeline.jsonl", '{"step": 1, "lengths": 3}\n', "line 1: lengths"),
        ("timeline.jsonl", '{"step": 1, "lengths": [1, 1, 1, 1, 1]}\n', "lacks `launch`"),
        ("metrics.jsonl", '{"step": 0}\n', "no finished step"),
        ("metrics.jsonl", '{"step": 1, "timing', "no finished step"),
        ("metrics.jsonl", "step,reward\n", "line 1 is not JSON"),
        ("metrics.jsonl", '{"step": 1}\n{"step": 1}\n', "line 2: step 1 follows 1"),
        ("metrics.jsonl", '{"step": 1, "timing_s/step": "2"}\n', "not a number"),
    ],
)
def test_bad_input_is_named(name, text, message, tmp_path):
    write_run(tmp_path, [step(train=1)])
    (tmp_path / name).unlink()
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_run(tmp_path)


def test_the_page_never_replaces_another_kind_of_file(tmp_path):
    write_run(tmp_path, [step(train=1)])
    done = megarl("report", tmp_path, "-o", tmp_path / "metrics.jsonl", status=2)
    assert "would replace" in done.stderr and len(read_run(tmp_path).steps) == 1
    done = megarl("report", tmp_path, "-o", tmp_path / ("x" * 300), status=2)
    assert "can't be written" in done.stderr
    assert "no step has ended under" in done.stderr  # its digest is not that of config.yaml
