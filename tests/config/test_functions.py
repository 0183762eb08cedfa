"""Users' files: how they are named, what they can import, and which files count as theirs."""

import json
import sys

import pytest
import yaml

from megarl.config.functions import anchor, load_function, source_files
from megarl.errors import InputError


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path):
    # Earlier tests in this process have left their own folders and modules behind.
    earlier = str(tmp_path.parent)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if not path.startswith(earlier)])
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__spec__", None) and module.__spec__.origin).startswith(earlier):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.chdir(tmp_path)
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in str(getattr(sys.modules[name], "__file__", "")):
            del sys.modules[name]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def load(reference):
    return load_function(str(reference), "reward.function")


# In each, the function gives the N of the one file that defines it.
LAYOUTS = {
    "plain": {"mine.py": "from utils import N\nf = lambda: N", "utils.py": "N = {}"},
    "lazy": {"mine.py": "def f():\n    import utils\n    return utils.N", "utils.py": "N = {}"},
    "relative": {"mine.py": "from . import utils\nf = lambda: utils.N", "utils.py": "N = {}"},
    "chain": {
        "mine.py": "import lib.core\nf = lambda: lib.core.N",
        "lib/__init__.py": "",
        "lib/core.py": "from utils import N",
        "utils.py": "N = {}",
    },
    "namespace": {"mine.py": "from lib import core\nf = lambda: core.N", "lib/core.py": "N = {}"},
    "package": {
        "pack/sub/mine.py": "from .. import N\nf = lambda: N",
        "pack/sub/__init__.py": "from .mine import f",
        "pack/__init__.py": "from pack.utils import N",
        "pack/utils.py": "N = {}",
    },
    "own package": {
        "pack/mine.py": "from pack.utils import N\nf = lambda: N",
        "pack/__init__.py": "",
        "pack/utils.py": "N = {}",
    },
    "parent": {"v1.2/my.mine.py": "from ..utils import N\nf = lambda: N", "utils.py": "N = {}"},
    "installed name": {"mine.py": "import yaml\nf = lambda: yaml.N", "yaml.py": "N = {}"},
    "standard name": {"mine.py": "from json import N\nf = lambda: N", "json.py": "N = {}"},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_folder_gets_its_own_neighbours(tmp_path, layout):
    main = next(iter(layout))
    functions = []
    for number in range(3):
        folder = tmp_path / f"user{number}"
        write(folder, {name: text.format(number) for name, text in layout.items()})
        (folder / "unused.py").write_text("raise SystemExit")
        functions.append(load(f"{folder / main}:f"))
        files = source_files(f"{folder / main}:f")
        assert files[0] == folder / main
        assert sorted(files) == sorted(folder / name for name in layout)
    assert [function() for function in functions] == [0, 1, 2]
    assert not hasattr(yaml, "N") and not hasattr(json, "N")


def test_a_neighbours_imports_stay_in_its_folder(tmp_path):
    write(tmp_path / "a", {"mine.py": "from utils import N\nf = lambda: N", "utils.py": "N = 1"})
    chain = {"mine.py": "from only_b import f", "only_b.py": "import utils\nf = lambda: utils.N"}
    write(tmp_path / "b", chain | {"utils.py": "N = 2"})
    assert [load("a/mine.py:f")(), load("b/mine.py:f")()] == [1, 2]


@pytest.mark.parametrize(
    "files",
    [
        {"math.py": "import math\nf = lambda: math.sqrt(9)"},
        {"mine.py": "import math\nf = lambda: math.sqrt(9)", "math.py": "def score(): ..."},
        {"mine.py": "import yaml\nf = lambda: yaml.safe_load('3')", "yaml/a.yaml": ""},
        {"mine.py": "from json.decoder import JSONDecoder\nf = lambda: 3", "json.py": "1 / 0"},
        {"mine.py": "import math\nf = lambda: 3", "math.py": "1 / 0", "__init__.py": "1 / 0"},
    ],
)
def test_installed_modules_stay_in_reach(tmp_path, files):
    write(tmp_path / "rewards", files)
    assert load(f"rewards/{next(iter(files))}:f")() == 3


def test_a_file_runs_once_until_it_or_a_neighbour_is_edited(tmp_path):
    write(tmp_path, {"mine.py": "from weights import N\nf = lambda: N", "weights.py": "N = 1"})
    first = load("mine.py:f")
    assert load("mine.py:f") is first
    write(tmp_path, {"weights.py": "N = 2"})
    assert (first(), load("mine.py:f")()) == (1, 2)


def test_a_module_is_named_as_a_file_is(tmp_path):
    files = {
        "lab/scores.py": "import numpy\ndef f():\n    from . import units\n    return units.N",
        "lab/__init__.py": "",
        "lab/units.py": "import importlib\nN = importlib.import_module('constants').N",
        "constants.py": "import megarl.errors\nN = 7",
    }
    write(tmp_path, files)
    assert source_files("lab.scores:f") == [tmp_path / name for name in files]
    assert load("lab.scores:f")() == 7
    assert load("statistics:mean")([1, 3]) == 2


def test_only_a_file_is_anchored(tmp_path):
    assert anchor("mine.py") == f"{tmp_path}/mine.py:compute_score"
    assert anchor("a:b/mine.py:f") == f"{tmp_path}/a:b/mine.py:f"
    for other in ("builtin:math", "grpo", "lab.pyramid:f"):
        assert anchor(other) == other
        assert source_files(other) == []


@pytest.mark.parametrize(
    ("reference", "text", "message"),
    [
        ("absent.py:f", "", "absent.py is no Python file"),
        ("absent.scores:f", "", "no module absent is installed"),
        ("mine:f", "import absent", "fails to import: ModuleNotFoundError"),
        ("mine.py:f", "from .absent import N", "No module named '.absent'"),
        ("mine.py:f", "raise SystemExit(3)", "fails to import: SystemExit"),
        ("mine.py:f", "def f(:", "SyntaxError"),
        ("mine.py:score", "def scores(): ...", "Did you mean scores?"),
        ("mine.py:f", "async def f(): ...", "f is async"),
    ],
)
def test_a_bad_reference_names_its_cause(tmp_path, reference, text, message):
    write(tmp_path, {"mine.py": text})
    with pytest.raises(InputError) as error:
        load(reference)
    assert message in str(error.value)
