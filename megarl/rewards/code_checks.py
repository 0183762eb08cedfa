"""Refusing a file of tests that would give every program the same score."""

import ast
import re
import warnings
from collections.abc import Iterator

from megarl.rewards.code_names import PARSE_ERRORS
from megarl.rewards.code_tests import Tests

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_TEST_NAME = re.compile(r"(?i)test|.*_tests?$|(check|verify|validate)$")
_CHECKING_CALL = re.compile(r"_?(assert|fail)|(raises|warns|check_call|check_output)$")
_LOOKS_UP_NAMES = {"globals", "locals", "vars", "dir", "getmembers", "getattr", "__dict__"}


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
        if "solution" not in tests.text:
            raise ValueError(
                "never import the program, so a right one would fail. "
                'Begin them with the line "from solution import *".'
            )
    else:
        statements = _reached(tree)
        for definition in _idle_definitions(tree, statements):
            if _is_a_test(definition):
                raise ValueError(
                    f"define {definition.name} and never run it, so a wrong program would pass. "
                    'Call it, or put the tests under "pytest" instead of "functional", '
                    'after a line "from solution import *".'
                )
    if not any(_is_a_check(node) for statement in statements for node in _uncaught(statement)):
        raise ValueError(
            "can't fail on a wrong result, so a wrong program would pass. "
            'Under "functional" or "pytest", assert each result, as in: assert f(4) == 8'
        )


def _reached(tree: ast.Module) -> list[ast.stmt]:
    """The top-level statements that run, and the definitions that those lead to."""
    definitions = [node for node in tree.body if isinstance(node, _Definition)]
    waiting = [node for node in definitions if not _is_handed_over(node, tree)]
    reached = [node for node in tree.body if node not in waiting]
    coroutines = _coroutines(tree)
    words: set[str] = set()
    runs_test_cases = False
    for statement in reached:  # it grows as we go
        words |= _mentions(statement, coroutines)
        runs_test_cases = runs_test_cases or _finds_test_cases(statement, tree)
        for definition in list(waiting):
            is_found = runs_test_cases and isinstance(definition, ast.ClassDef)
            if definition.name in words or words & _LOOKS_UP_NAMES or is_found:
                waiting.remove(definition)
                reached.append(definition)
    return reached


def _idle_definitions(tree: ast.Module, reached: list[ast.stmt]) -> Iterator[_Definition]:
    """The functions and classes that nothing runs, at any depth."""
    words = _mentions(ast.Module(reached, []), _coroutines(tree))
    for statement in tree.body:
        if isinstance(statement, _Definition) and statement not in reached:
            yield statement
    if words & _LOOKS_UP_NAMES:
        return
    # unittest finds a class's methods by itself.
    uses_unittest = any(word == "unittest" or word.endswith("TestCase") for word in words)
    for statement in reached:
        for parent in ast.walk(statement):
            if uses_unittest and isinstance(parent, ast.ClassDef):
                continue
            for node in ast.iter_child_nodes(parent):
                if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                    continue
                if node.name not in words and not _is_handed_over(node, tree):
                    yield node


def _is_handed_over(definition: _Definition, tree: ast.Module) -> bool:
    """Whether a decorator that the tests define gets it, and so may run it."""
    own = {node.name for node in tree.body if isinstance(node, _Definition)}
    nodes = (node for decorator in definition.decorator_list for node in ast.walk(decorator))
    return any(_word(node) in own for node in nodes)


def _coroutines(tree: ast.Module) -> set[str]:
    return {node.name for node in tree.body if isinstance(node, ast.AsyncFunctionDef)}


def _mentions(root: ast.AST, coroutines: set[str]) -> set[str]:
    """The names in use. A name alone on a line runs nothing, nor does a call with no `await`."""
    idle: set[ast.AST] = set()
    for node in ast.walk(root):
        match node:
            case ast.Expr(value=ast.Name() | ast.Attribute() as name):
                idle.add(name)
            case ast.Expr(value=ast.Call(func=ast.Name() as name)) if name.id in coroutines:
                idle.add(name)
    return {_word(node) for node in ast.walk(root) if node not in idle}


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


def _is_a_test(statement: _Definition) -> bool:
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
