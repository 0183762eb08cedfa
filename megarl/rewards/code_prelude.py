"""The names that a program may use without importing them, as on LeetCode and in contest sets."""

import ast
import builtins
import functools
import importlib
import importlib.util
import re
from dataclasses import dataclass

from megarl.rewards.code_names import parse, read_names, tested_names

# Each gives itself and its public names. Where two have the same name, the earlier wins.
_MODULES = (
    *("math", "itertools", "heapq", "functools", "collections", "bisect", "typing", "operator"),
    *("copy", "string", "random", "re", "fractions", "decimal", "statistics", "datetime"),
    *("sys", "io", "json", "time"),
)
_SORTED_CONTAINERS = {"SortedDict", "SortedList", "SortedSet"}


@dataclass(frozen=True)
class Prelude:
    """What runs before one program."""

    preload: str  # imports of standard modules, which all of the program's runs share
    source: str  # binds the names, among the built-in ones


@functools.cache
def customary_names() -> dict[str, str]:
    """The module that each name comes from. A module's own name is listed too."""
    homes = {name: name for name in _MODULES}
    for home in reversed(_MODULES):
        module = importlib.import_module(home)
        names = getattr(module, "__all__", dir(module))
        homes.update((name, home) for name in names if not name.startswith("_"))
    return {name: home for name, home in homes.items() if not hasattr(builtins, name)}


def make_prelude(program: str, tests: str) -> Prelude:
    """Imports only what the program or the tests' source mentions, since imports take time."""
    text = f"{program}\n{tests}"
    words = set(re.findall(r"\w+", text))
    homes = customary_names()
    names = sorted(words.intersection(homes) - _left_to_the_program(program, tests))
    lines = [_import_line(name, homes[name], text) for name in names]
    if re.search(r"\bnp\.", text):
        lines.append("import numpy as np")
    if words & _SORTED_CONTAINERS and importlib.util.find_spec("sortedcontainers"):
        lines.append(f"from sortedcontainers import {', '.join(sorted(_SORTED_CONTAINERS))}")
    # The tests run second, but the program's annotations may already name their classes.
    for statement in getattr(parse(tests), "body", []):
        if isinstance(statement, ast.ClassDef):
            lines.append(f"globals().setdefault({statement.name!r}, object)")
    modules = sorted({homes[name] for name in names})
    return Prelude("\n".join(f"import {module}" for module in modules), "\n".join(lines))


def _import_line(name: str, home: str, text: str) -> str:
    if name not in _MODULES:
        return f"from {home} import {name}"
    # `bisect`, `copy` and others name both a module and something in it. Their use tells which.
    module = importlib.import_module(name)
    attributes = re.findall(rf"\b{name}\.(\w+)", text)
    if hasattr(module, name) and not any(hasattr(module, word) for word in attributes):
        return f"from {name} import {name}"
    return f"import {name}"


def _left_to_the_program(program: str, tests: str) -> frozenset[str]:
    """The names under test: `math.gcd` must not pass the tests of a program that has no `gcd`."""
    tested = tested_names(tests).difference(_MODULES)
    if not tested & read_names(program).bound:
        return tested
    # The others may be the tests' own tools, as in `assert f(2) == sqrt(2)`.
    asserted = set()
    for node in ast.walk(parse(tests) or ast.Pass()):
        match node:
            case ast.Assert(test=ast.Compare(left=ast.Call(func=ast.Name(id=name)) as call)):
                if sum(isinstance(part, ast.Name) for part in ast.walk(call)) == 1:
                    asserted.add(name)
    return tested & asserted
