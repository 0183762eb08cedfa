"""Choosing the program among a response's blocks.

The choice reads the text alone, and never tries blocks until one passes: so a response gets one
attempt, its last.
"""

import ast
import builtins
import re
from dataclasses import dataclass

from megarl.rewards.code_names import Names, parse, read_names, tested_names
from megarl.rewards.code_prelude import customary_names
from megarl.rewards.code_tests import Tests
from megarl.rewards.fences import Block

_READS = re.compile(r"\binput\b(?!\s*=)|\bstdin\b(?!\s*=)|\b(open|read)\(0\b")
_WRITES = re.compile(r"\b(print|stdout|write)\b")
_LOOKS_LIKE_PYTHON = re.compile(r"(?m)^\s*(def|class|import|from)\s|\blambda\b|\b(print|input)\(")
_DECLARATIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)


@dataclass(frozen=True)
class _Snippet:
    """A block of Python, and what can be read off it."""

    text: str
    names: Names
    reads_input: bool
    writes_output: bool
    is_whole: bool  # it could be the program by itself

    @property
    def supplies(self) -> frozenset[str]:
        """What another block may need this one for. A draft's `import sys` is not among it."""
        names = self.names.defined | self.names.bound.difference(customary_names())
        return names.difference(vars(builtins))


def choose_program(blocks: list[Block], tests: Tests, join: bool) -> str:
    """The last block of code, after the earlier ones that define what it or the tests lack.

    With `join`, all earlier blocks are kept, except for whole programs that a later one replaces.
    """
    texts = [block.text for block in blocks if _is_code(block)]
    if not texts:
        return blocks[-1].text if blocks else ""
    if len(texts) == 1:
        return texts[0]

    is_call = tests.form == "call"
    tested = frozenset({tests.text, "Solution"}) if is_call else tested_names(tests.text)
    snippets = [_read_snippet(text, tests, tested) for text in texts]
    tested &= {name for snippet in snippets for name in snippet.names.assigned}
    snippets = _without_illustrations(snippets, tested)
    wholes = [snippet for snippet in snippets if snippet.is_whole]
    if is_call and wholes:  # the function or the method, whichever came last
        tested &= wholes[-1].names.assigned

    chosen: list[_Snippet] = []
    used = set(tested)
    bound: set[str] = set()
    for snippet in reversed(snippets):
        lacking = used - bound
        is_needed = lacking & snippet.supplies or lacking & tested & snippet.names.assigned
        is_replaced = snippet.is_whole and any(later.is_whole for later in chosen)
        if not chosen or is_needed or (join and not is_replaced):
            chosen.insert(0, snippet)
            used |= snippet.names.used
            bound |= snippet.names.bound
    return "\n".join(snippet.text for snippet in chosen)


def _is_code(block: Block) -> bool:
    """Output, shell commands and interpreter sessions are no code. Broken Python is."""
    if block.text.lstrip().startswith((">>>", "$ ")):
        return False
    if block.label and not block.is_labelled_python:
        return False
    tree = parse(block.text)
    if not block.label and not _LOOKS_LIKE_PYTHON.search(block.text):
        return tree is not None and any(isinstance(node, ast.Call) for node in ast.walk(tree))
    return tree is None or not all(map(_is_a_bare_value, tree.body))


def _is_a_bare_value(statement: ast.stmt) -> bool:
    """Whether this is a line such as `[1, 2]` or `Output: 8`, which parses but does nothing."""
    match statement:
        case ast.Expr() | ast.AnnAssign(value=None):
            return not any(isinstance(node, ast.Call) for node in ast.walk(statement))
    return False


def _read_snippet(text: str, tests: Tests, tested: frozenset[str]) -> _Snippet:
    names = read_names(text)
    code = re.sub(r"(?m)(^|\s)#.*", "", text)
    reads_input = bool(_READS.search(code))
    writes_output = bool(_WRITES.search(code))
    if tests.form == "script":
        tree = parse(text)
        acts = tree is None or not all(isinstance(node, _DECLARATIONS) for node in tree.body)
        is_whole = acts and reads_input and writes_output
    else:
        is_whole = bool(names.assigned & tested)
    return _Snippet(text, names, reads_input, writes_output, is_whole)


def _without_illustrations(snippets: list[_Snippet], tested: frozenset[str]) -> list[_Snippet]:
    """Drops the blocks that only quote or explain the program, or show how to use it."""
    kept: list[_Snippet] = []
    for snippet in snippets:
        wholes = [earlier for earlier in kept if earlier.is_whole]
        if snippet.is_whole or not _illustrates(snippet, wholes, tested):
            kept.append(snippet)
    return kept


def _illustrates(snippet: _Snippet, wholes: list[_Snippet], tested: frozenset[str]) -> bool:
    if any(_lines(snippet.text) in _lines(whole.text) for whole in wholes):
        return True
    if any(snippet.names.defined & whole.names.used for whole in wholes):
        return False  # it adds or corrects a helper
    if not wholes:
        return False
    if re.match(r"return\b", snippet.text):  # a line out of a function
        return True
    if tested:
        known = {name for whole in wholes for name in whole.names.bound | whole.names.used}
        return bool(snippet.names.used & tested or _loose_names(snippet, wholes) - known)
    if snippet.reads_input:
        return False
    calls_a_whole = any(snippet.names.used & whole.names.defined for whole in wholes)
    if snippet.writes_output:
        return calls_a_whole
    if "main" in snippet.names.used & (wholes[-1].names.defined - wholes[-1].names.used):
        return False  # it starts the program
    return calls_a_whole or bool(_loose_names(snippet, wholes))


def _loose_names(snippet: _Snippet, wholes: list[_Snippet]) -> frozenset[str]:
    """The names that a formula, such as `O(n)`, leaves unbound. A part of a program has none."""
    names = snippet.names
    if names.defined or any(names.bound & whole.names.used for whole in wholes):
        return frozenset()
    return names.lacking.difference(vars(builtins), customary_names())


def _lines(text: str) -> str:
    """The lines without their indents, each between two newlines."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return "\n".join(["", *lines, ""])
