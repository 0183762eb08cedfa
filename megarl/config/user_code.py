"""Importing a user's file, so that it finds its own neighbours and no other folder's.

Python has one module for each name, and two folders may each hold a `utils.py`. So this module is
also a package, with a subpackage for every folder. A subpackage's name spells out the folder's
path, so that a spawned process can import whatever a pickle names. A neighbour keeps its plain
name if Python would find it under that name anyway.
"""

import builtins
import contextlib
import functools
import importlib.util
import linecache
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from megarl.config import imports
from megarl.config.imports import INIT, Import

__path__: list[str] = []
_DOT = "%2E"  # stands for a dot in the name of a file or a folder
_PINNED_VARIABLE = "_MEGARL_PINNED_SOURCES"
_plain_roots: dict[str, Path] = {}  # of the neighbours that keep their plain names


def import_file(path: Path) -> ModuleType:
    """The module of a user's file. It runs once, unless it or a neighbour is edited."""
    root = imports.root_of(path)
    _forget_if_edited(root)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for `importlib` and `pickle`, which pass us by
    importlib.invalidate_caches()
    stem = path.parent if path.name == INIT and path.parent != root else path.with_suffix("")
    parts = stem.relative_to(root).parts
    in_package = root != path.parent and not any("." in part for part in parts)
    if in_package and _keep_plain_name(parts[0], root, root):
        return importlib.import_module(".".join(parts))
    return importlib.import_module(_private_name(stem, root))


def pin(sources: Mapping[Path, bytes]) -> None:
    """Makes this process, and those that it starts, import this text in place of these files."""
    imports.pinned.update(sources)
    if not sources:
        return
    with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:  # a full disk ends no run
        pickle.dump(imports.pinned, file)
        file.flush()
        descriptor = os.dup(file.fileno())  # it stays open for as long as we live
        os.environ[_PINNED_VARIABLE] = f"/proc/{os.getpid()}/fd/{descriptor}"


def readable(message: str) -> str:
    """A message without the long names of the folders' packages."""
    return re.sub(rf"{re.escape(__name__)}\._[0-9a-f]+", "", message)


def _private_name(stem: Path, root: Path) -> str:
    parts = [part.replace(".", _DOT) for part in stem.relative_to(root).parts]
    return ".".join([__name__, f"_{os.fsencode(root).hex()}", *parts])


def _keep_plain_name(top: str, folder: Path, root: Path) -> bool:
    """Whether Python finds this very module by itself. If so, its imports become ours to steer."""
    found = imports.locate(folder / top)
    if found is None or imports.origin(imports.usual_spec(top)) != found.resolve():
        return False
    if top not in sys.modules:
        _plain_roots[top] = root
    return True


def _forget_if_edited(root: Path) -> None:
    loaders = {}
    for name, module in list(sys.modules.items()):
        # A lazy module would be woken by a look at its attributes.
        loader = vars(module).get("__loader__") if type(module) is ModuleType else None
        if isinstance(loader, _Loader) and loader.root == root:
            loaders[name] = loader
    if any(loader.is_stale() for loader in loaders.values()):
        package = _private_name(root, root)
        for name in list(sys.modules):
            if name in loaders or f"{name}.".startswith(f"{package}."):
                del sys.modules[name]


class _Loader(SourceFileLoader):
    """Runs a user's module from its source. With a `root`, its imports find its neighbours."""

    def __init__(self, name: str, file: Path, root: Path | None) -> None:
        super().__init__(name, str(file))
        self.root = root
        self._file = file
        self._source = imports.read_source(file)
        self._package_of = functools.cache(self._find_package)

    def is_stale(self) -> bool:
        return not imports.is_file(self._file) or imports.read_source(self._file) != self._source

    def get_code(self, fullname: str) -> CodeType:
        """Cached bytecode is never used: it may be that of another version of the file."""
        code = compile(self._source, self.path, "exec", dont_inherit=True)
        if self._file in imports.pinned:  # a traceback shows the lines that ran
            lines = importlib.util.decode_source(self._source).splitlines(keepends=True)
            linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        return code

    def exec_module(self, module: ModuleType) -> None:
        if self.root:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        super().exec_module(module)
        name = self.name.rpartition(".")[2]
        lies_in_root = self.root and self.name == _private_name(self.root / name, self.root)
        if lies_in_root and imports.is_installed(name):
            vars(module).setdefault("__getattr__", functools.partial(_from_installed, name))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        # Only C code passes an empty list, and it then looks the module up under the same name.
        is_steered = not level and fromlist != []
        package = self._package_of(name, tuple(fromlist or ())) if is_steered else None
        if package is None:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        return builtins.__import__(name, {"__package__": package}, None, fromlist or (), level=1)

    def _find_package(self, module: str, names: tuple[str, ...]) -> str | None:
        """The private package that an absolute import reads from, if any."""
        assert self.root is not None
        statement = Import(module, names)
        folder = imports.neighbour_folder(self._file, self.root, statement)
        if folder is None or _keep_plain_name(statement.top, folder, self.root):
            return None
        return _private_name(folder, self.root)


def _from_installed(module: str, name: str) -> Any:
    """A name that a neighbour lacks: `math.sqrt` works beside a `math.py` that holds a reward."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


class _Finder:
    """Finds the private packages' modules, and gives our loader to users' other modules."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith(f"{__name__}._"):
            return self._find_private(name)
        root = _plain_roots.get(name.partition(".")[0])
        if root is None and not imports.pinned:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (other.find_spec(name, path) for other in others if hasattr(other, "find_spec"))
        spec = next(filter(None, specs), None)
        file = imports.origin(spec)
        if spec is None or file is None or file.suffix != ".py":
            return spec
        if root and file.is_relative_to(root):
            spec.loader = _Loader(name, file, root)
        elif file in imports.pinned:
            spec.loader = _Loader(name, file, None)
        return spec

    def _find_private(self, name: str) -> ModuleSpec | None:
        encoded, *parts = name.removeprefix(f"{__name__}._").split(".")
        root = Path(os.fsdecode(bytes.fromhex(encoded)))
        stem = root.joinpath(*(part.replace(_DOT, ".") for part in parts))
        found = imports.locate(stem) if parts else root
        if found is None:
            return None
        if imports.is_file(found):
            loader = _Loader(name, found, root)
            return importlib.util.spec_from_file_location(name, found, loader=loader)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(found)]
        return spec


sys.meta_path.insert(0, _Finder())
if os.access(os.environ.get(_PINNED_VARIABLE, ""), os.R_OK):
    imports.pinned.update(pickle.loads(Path(os.environ[_PINNED_VARIABLE]).read_bytes()))
