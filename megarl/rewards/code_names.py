"""The global names that a piece of Python binds and uses, found without running it."""

import ast
import re
import symtable
import warnings
from dataclasses import dataclass

# What Python raises on text that it can't parse: a null byte and deep nesting have their own.
PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)


@dataclass(frozen=True)
class Names:
    """The global names of one piece of source."""

    defined: frozenset[str] = frozenset()  # by `def` or `class`
    assigned: frozenset[str] = frozenset()  # in any way but an import
    imported: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()

    @property
    def bound(self) -> frozenset[str]:
        return self.assigned | self.imported

    @property
    def lacking(self) -> frozenset[str]:
        return self.used - self.bound


def parse(source: str) -> ast.Module | None:
    """The syntax tree, or None if this is not Python."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except PARSE_ERRORS:
        return None


def read_names(source: str) -> Names:
    """Broken Python has only the names that it tries to define."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = symtable.symtable(source, "source", "exec")
    except PARSE_ERRORS:
        defined = frozenset(re.findall(r"(?m)^(?:def|class) +(\w+)", source))
        return Names(defined=defined, assigned=defined)
    symbols = module.get_symbols()
    assigned = {symbol.get_name() for symbol in symbols if symbol.is_assigned()}
    used = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    scopes = module.get_children()
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            if symbol.is_global() and symbol.is_referenced():
                used.add(symbol.get_name())
            if symbol.is_declared_global() and symbol.is_assigned():
                assigned.add(symbol.get_name())
    return Names(
        defined=frozenset(symbol.get_name() for symbol in symbols if symbol.is_namespace()),
        assigned=frozenset(assigned),
        imported=frozenset(symbol.get_name() for symbol in symbols if symbol.is_imported()),
        used=frozenset(used),
    )


def tested_names(tests: str) -> frozenset[str]:
    """The names that a file of tests uses without binding them, or takes from `solution`."""
    names = set(read_names(tests).lacking)
    for node in ast.walk(parse(tests) or ast.Pass()):
        match node:
            case ast.ImportFrom(module="solution"):
                names.update(alias.name for alias in node.names)
            case ast.Attribute(value=ast.Name(id="solution")):
                names.add(node.attr)
    return frozenset(names)
