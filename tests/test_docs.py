"""The docs keep up with the code."""

import ast
import re

from megarl.config.load import keys
from megarl.config.schema import Config
from tests.support.processes import ROOT, python

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
CHECKOUT_FILE = r"\b(?:docs|tools|tests|configs|constraints|examples)/[\w/]+\.[a-z]+"


def test_the_settings_page_is_current():
    assert (
        python(ROOT / "tools/config_reference.py").stdout == (ROOT / "docs/config.md").read_text()
    )


def test_every_setting_that_a_page_names_exists():
    pattern = rf"(?<![\w/.-])(?:{'|'.join(Config.model_fields)})\.[a-z_.0-9]*[a-z0-9](?=[=`])"
    pages = [page for page in PAGES if page.name != "from_verl.md"]  # it names verl's too
    named = {key for page in pages for key in re.findall(pattern, page.read_text())}
    named = {re.sub(r"^(rollout\.vllm)\..*", r"\1", key) for key in named}
    assert len(named) > 30
    known = {name for key, _ in keys() for name in (key, key.rpartition(".")[0])}
    known.add("run.metrics")  # of the Python API's result
    assert {key for key in named - known if not key.endswith(".py")} == set()


def test_every_file_that_a_page_or_a_message_names_exists():
    missing = []
    for page in [*PAGES, *ROOT.glob("megarl/**/*.py")]:
        text = page.read_text()
        paths = re.findall(CHECKOUT_FILE, text)
        links = re.findall(r"\]\((?!https)([^)#]+)", text) if page in PAGES else []
        targets = [*(ROOT / path for path in paths), *(page.parent / link for link in links)]
        missing += [(page.name, target) for target in targets if not target.exists()]
    assert not missing


def test_every_heading_that_a_page_links_to_exists():
    missing = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./]*)#([^)]+)\)", page.read_text()):
            target = page.parent / name if name else page
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            if anchor not in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]:
                missing.append((page.name, name, anchor))
    assert not missing


def test_no_message_names_a_file_that_only_a_checkout_has():
    named = []
    for path in ROOT.glob("megarl/**/*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                named += re.findall(CHECKOUT_FILE, str(node.value))
    assert not named
