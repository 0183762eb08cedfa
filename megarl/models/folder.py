"""Finding a model's files, and checking them without reading a weight."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from safetensors import SafetensorError, safe_open

from megarl.errors import InputError
from megarl.models.families import family_named
from megarl.models.spec import ModelSpec, read_json
from megarl.models.table import EMBEDDING, HEAD, tensor_shapes

_SETTINGS = ["*.json", "*.jinja", "tokenizer.model"]
_WEIGHTS = "model*.safetensors"


def find_config(path: str, revision: str | None = None) -> Path:
    """A folder with at least the model's config.json, which `path` may also name itself."""
    file = Path(path).expanduser()
    if file.name == "config.json" and file.is_file():
        return file.parent
    return _find(path, ["config.json"], revision)


@contextmanager
def about_the_critic() -> Iterator[None]:
    """Makes the errors raised inside it name `critic.path` in place of `model.path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"critic.path: {str(error).removeprefix('model.path: ')}") from None


def find_model(path: str, weights: bool = False, revision: str | None = None) -> Path:
    """The folder that `path` names. From a hub, weights are fetched only when asked for."""
    patterns = [*_SETTINGS, _WEIGHTS] if weights else _SETTINGS
    return _find(path, patterns, revision)


def hub_commit(path: str, revision: str | None) -> str | None:
    """The commit that a hub model's branch or tag stands for now. None for a folder."""
    if Path(path).expanduser().is_dir():
        return None
    return find_model(path, revision=revision).name  # the hub's cache names a snapshot by it


def _find(path: str, patterns: list[str], revision: str | None) -> Path:
    """A local folder, or the hub's cache once the files that match `patterns` are in it."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise InputError(f"model.path: {path} has no config.json. Name a Hugging Face folder.")
        return folder.resolve()
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        raise InputError(f"model.path: {path} is neither a folder nor a name like owner/model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with nullcontext() if _WEIGHTS in patterns else disable_progress_bars():
            return Path(snapshot_download(path, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        wanted = f"its revision {revision} " if revision else ""
        raise InputError(
            f"model.path: {path} is no folder, and {wanted}could not be downloaded ({reason}). "
            "Check the name; on offline nodes, download it beforehand and give its folder."
        ) from None


def weight_files(folder: Path, spec: ModelSpec) -> dict[str, Path]:
    """The file of each tensor. Reads headers only, and refuses what the config doesn't explain."""
    files, found = _read_headers(folder)
    expected = tensor_shapes(spec)
    for name, shape in expected.items():
        if found.get(name) != shape:
            actual = f"has shape {found[name]}" if name in found else "is missing"
            raise InputError(
                f"{folder}: {name} {actual}, and config.json implies {shape}. "
                "Use the config.json that came with these weights."
            )
    for name in sorted(found.keys() - expected.keys()):
        if name == HEAD and _starts_alike(files[HEAD], files[EMBEDDING]):
            continue
        if name == HEAD:
            raise InputError(
                f"{folder}: {HEAD} differs from the embedding. Set tie_word_embeddings to false."
            )
        if not family_named(spec.family).is_unused(spec, name):
            raise InputError(
                f"{folder} holds {name}, which a {spec.family} model with this config.json lacks. "
                "Use the config.json that came with these weights."
            )
    return {name: files[name] for name in expected}


def _read_headers(folder: Path) -> tuple[dict[str, Path], dict[str, tuple[int, ...]]]:
    """The file and the shape of each tensor in a folder."""
    paths = [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists() and not paths[0].exists():
        names = set(read_json(index).get("weight_map", {}).values())
        paths = [folder / name for name in sorted(names)]
    files = {}
    shapes = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    files[name] = path
                    shapes[name] = tuple(file.get_slice(name).get_shape())
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{path} can't be read ({error}). megarl needs the weights as safetensors: "
                "download them again, or convert them with transformers' save_pretrained."
            ) from None
    return files, shapes


def _starts_alike(head: Path, embedding: Path) -> bool:
    """Whether the head's first rows are the embedding's. Some tools save a tied matrix twice."""
    with safe_open(head, "pt") as head_file, safe_open(embedding, "pt") as embedding_file:
        return head_file.get_slice(HEAD)[:64].equal(embedding_file.get_slice(EMBEDDING)[:64])
