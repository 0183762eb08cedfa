"""What a user's file imports, and which files those imports mean. Nothing here runs the file."""

import ast
import importlib.util
import site
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

INIT = "__init__.py"
_MEGARL = str(Path(__file__).parents[1])
_LIBRARIES = [
    Path(folder).resolve()
    for folder in (sysconfig.get_path("stdlib"), *site.getsitepackages(), _MEGARL)
]

# The text that this process takes for these files, whatever has become of them on the disk.
pinned: dict[Path, bytes] = {}


@dataclass(frozen=True)
class Import:
    """An import statement: `from <level dots><module> import <names>`."""

    module: str
    names: Sequence[str] = ()
    level: int = 0

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]

    def candidates(self) -> list[str]:
        """The module, and each name in case it is a submodule."""
        return [self.module, *(f"{self.module}.{name}".lstrip(".") for name in self.names)]


def read_source(path: Path) -> bytes:
    return pinned[path] if path in pinned else path.read_bytes()


def is_file(path: Path) -> bool:
    return path in pinned or path.is_file()


def is_library(path: Path) -> bool:
    """Whether a file belongs to the standard library, an installed package or megarl."""
    if "site-packages" in path.parts or "dist-packages" in path.parts:
        return True
    return any(path.is_relative_to(folder) for folder in _LIBRARIES)


def locate(stem: Path) -> Path | None:
    """The file of the module or package at `stem`, or its folder if it has no `__init__.py`."""
    for path in (Path(f"{stem}.py"), stem / INIT):
        if is_file(path):
            return path
    holds_pinned = any(path.is_relative_to(stem) for path in pinned)
    return stem if holds_pinned or stem.is_dir() else None


def usual_spec(top: str) -> ModuleSpec | None:
    """What Python itself would import under a name with no dots."""
    try:
        return importlib.util.find_spec(top)
    except ValueError:  # a module that was made by hand
        return None


def origin(spec: ModuleSpec | None) -> Path | None:
    return Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None


def is_installed(top: str) -> bool:
    spec = usual_spec(top)
    if spec is None:
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(is_library(Path(place).resolve()) for place in places)


def root_of(path: Path) -> Path:
    """The folder from which a file's absolute imports start.

    A file that never imports from its package stands alone, so that no `__init__.py` runs for it.
    """
    statements = list(imports_of(path))
    level = max((statement.level for statement in statements), default=0)
    root = path.parent
    for _ in range(level - 1):
        root = root.parent
    top_package = None
    while is_file(root / INIT) and root != root.parent:
        top_package = root.name
        root = root.parent
    if level or any(statement.top == top_package for statement in statements):
        return root
    return path.parent


def neighbour_folder(importer: Path, root: Path, statement: Import) -> Path | None:
    """The user's folder that an absolute import reads from. None leaves the import to Python."""
    for folder in (root, importer.parent):
        found = locate(folder / statement.top)
        if found is None or (found == importer and found.name != INIT):
            continue
        if not is_file(found) and not _holds_any(folder, statement.candidates()):
            continue  # a folder of data, such as `datasets` or `wandb`
        if not is_installed(statement.top):
            return folder
        # An installed module is hidden only where Python would hide it too.
        is_script = importer.parent == root and not is_file(root / INIT)
        is_own_package = found.name == INIT and importer.is_relative_to(found.parent)
        if is_file(found) and (is_script or is_own_package):
            return folder if _holds_any(folder, [statement.module]) else None
    return None


def _holds_any(folder: Path, modules: Sequence[str]) -> bool:
    found = (locate(folder.joinpath(*module.split("."))) for module in modules)
    return any(path and is_file(path) for path in found)


def imports_of(path: Path) -> Iterator[Import]:
    """A file's imports, those in functions too. A file that is not Python has none."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(read_source(path))
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (Import(alias.name) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield Import(module or "", [alias.name for alias in aliases], level)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(module))],
            ) if module.partition(".")[0]:
                yield Import(module)


def usual_files(module: str) -> list[Path]:
    """The files that Python itself would run to import a module: its packages', then its own."""
    top, _, rest = module.partition(".")
    spec = usual_spec(top)
    if spec is None:
        return []
    file = origin(spec)
    files = [file] if file and file.suffix == ".py" else []
    for folder in spec.submodule_search_locations or []:
        files += _files_along(Path(folder).resolve(), rest)
    return files


def _files_along(folder: Path, module: str) -> Iterator[Path]:
    for part in module.split(".") if module else ():
        folder = folder / part
        found = locate(folder)
        if found and is_file(found):
            yield found


def own_files(path: Path, root: Path | None) -> list[Path]:
    """A file, then the user's own files that importing or calling it can run.

    Without a `root`, the file is imported by Python's own rules.
    """
    found = [path]
    if root:
        packages = [folder for folder in path.parents if root in folder.parents]
        found += [folder / INIT for folder in packages if is_file(folder / INIT)]
    found = list(dict.fromkeys(found))
    for importer in found:  # it grows as we go
        for statement in imports_of(importer):
            for file in _files_of(importer, root, statement):
                if file not in found and not is_library(file):
                    found.append(file)
    return found


def _files_of(importer: Path, root: Path | None, statement: Import) -> Iterator[Path]:
    folder = None
    if statement.level:
        folder = importer.parents[min(statement.level, len(importer.parents)) - 1]
        if is_file(folder / INIT):
            yield folder / INIT
    elif root and importer.is_relative_to(root):
        folder = neighbour_folder(importer, root, statement)
    for module in statement.candidates():
        yield from _files_along(folder, module) if folder else usual_files(module)
