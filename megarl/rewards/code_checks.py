"""Refusing a file of tests that would give every program the same score."""

import ast
import re
import warnings
from collections.abc import Iterator

from megarl.rewards.code_names import PARSE_ERRORS
from megarl.rewards.code_tests import Tests

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_TEST_NAME = re.compile(r"(?i)test|check$")
_CHECKING_CALL = re.compile(r"_?(assert|fail)|(raises|warns|check_call|check_output)$")
_LOOKS_UP_NAMES = {"globals", "locals", "vars", "dir", "getmembers"}


def check_source(tests: Tests) -> None:
    """Raises a ValueError that completes the sentence "The tests ...", and gives the fix."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(tests.text, "tests", "exec", dont_inherit=True)
            tree = ast.parse(tests.text)
    except PARSE_ERRORS as error:
        raise ValueError(f"are not Python ({error}). Mend or remove the row.") from None

    if tests.form == "pytest":
        statements = tree.body
        names = [node.name for node in ast.walk(tree) if isinstance(node, _Definition)]
        if not any(name.startswith("test") for name in names):
            raise ValueError(
                "define no test_ function for pytest to run. "
                'Put plain statements under "functional" instead of "pytest".'
            )
    else:
        statements = _reached(tree)
        for statement in tree.body:
            if statement not in statements and _is_a_test(statement):
                raise ValueError(
                    f"define {getattr(statement, 'name', '')} and never run it, so a wrong program "
                    'would pass. Call it, or put the tests under "pytest" instead of "functional", '
                    'after a line "from solution import *".'
                )
    if not any(_is_a_check(node) for statement in statements for node in _uncaught(statement)):
        raise ValueError(
            "can't fail on a wrong result, so a wrong program would pass. "
            'Under "functional" or "pytest", assert each result, as in: assert f(4) == 8'
        )


def _reached(tree: ast.Module) -> list[ast.stmt]:
    """The top-level statements that run, and the definitions that those lead to."""
    waiting = [node for node in tree.body if isinstance(node, _Definition)]
    reached = [node for node in tree.body if node not in waiting]
    words: set[str] = set()
    runs_test_cases = False
    for statement in reached:  # it grows as we go
        words.update(_word(node) for node in ast.walk(statement))
        runs_test_cases = runs_test_cases or _finds_test_cases(statement, tree)
        for definition in list(waiting):
            is_found = runs_test_cases and isinstance(definition, ast.ClassDef)
            if definition.name in words or words & _LOOKS_UP_NAMES or is_found:
                waiting.remove(definition)
                reached.append(definition)
    return reached


def _finds_test_cases(statement: ast.stmt, tree: ast.Module) -> bool:
    """Whether the statement has unittest run the classes that it finds in the module."""
    runners = {"main", "loadTestsFromModule"}
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(value=owner, attr=name) if name in runners:
                if _word(owner) != "pytest":
                    return True
            case ast.Name(id="main"):
                if not any(getattr(other, "name", "") == "main" for other in tree.body):
                    return True
    return False


def _word(node: ast.AST) -> str:
    """The name that a node mentions: `b` for both `b` and `a.b`."""
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return word
    return ""


def _is_a_test(statement: ast.stmt) -> bool:
    if not isinstance(statement, _Definition):
        return False
    is_named = _TEST_NAME.match(statement.name) or _is_a_test_case(statement)
    return bool(is_named) and any(map(_is_a_check, ast.walk(statement)))


def _is_a_test_case(statement: ast.stmt) -> bool:
    bases = statement.bases if isinstance(statement, ast.ClassDef) else []
    return any(_word(base).endswith("TestCase") for base in bases)


def _is_a_check(node: ast.AST) -> bool:
    match node:
        case ast.Assert(test=ast.Tuple(elts=[_, *_])):  # `assert (a == b, "why")` always holds
            return False
        case ast.Assert(test=ast.Constant(value=value)):
            return not value
        case ast.Assert() | ast.Raise():
            return True
        case ast.Call(args=[] | [ast.Constant(value=0 | None)]) if _exits(node):
            return False
        case ast.Call():
            return _exits(node) or bool(_CHECKING_CALL.match(_word(node.func)))
    return False


def _exits(call: ast.Call) -> bool:
    return _word(call.func) in ("exit", "quit", "_exit")


def _uncaught(root: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, without the bodies of `try` statements that catch a failed assertion."""
    nodes = [root]
    while nodes:
        node = nodes.pop()
        yield node
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Try) and _swallows_failures(node):
            children = [child for child in children if child not in node.body]
        nodes += children


def _swallows_failures(statement: ast.Try) -> bool:
    if any(isinstance(node, ast.Call) and _exits(node) for node in ast.walk(statement)):
        return False
    for handler in statement.handlers:
        caught = set(map(_word, ast.walk(handler.type))) if handler.type else {"BaseException"}
        if caught & {"AssertionError", "Exception", "BaseException"}:
            return True
    return False
