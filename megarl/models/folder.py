"""Finding a model's files, and checking them without reading a weight."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from safetensors import SafetensorError

from megarl.errors import InputError
from megarl.models.families import family_named
from megarl.models.fp8_files import block_shape, is_fp8, widened
from megarl.models.spec import ModelSpec, read_json
from megarl.models.stored import Stored, StoredWeights, tensors_in
from megarl.models.table import EMBEDDING, HEAD, tensor_shapes

_SETTINGS = ["*.json", "*.jinja", "tokenizer.model"]
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WEIGHTS = "model*.safetensors"


def find_config(path: str, revision: str | None = None) -> Path:
    """A folder with at least the model's config.json, which `path` may also name itself."""
    file = Path(path).expanduser()
    if file.name == "config.json" and file.is_file():
        return file.parent
    return _find(path, ["config.json"], revision)


@contextmanager
def about(key: str) -> Iterator[None]:
    """Makes the errors raised inside it name this setting in place of `model.path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{key}: {str(error).removeprefix('model.path: ')}") from None


def about_the_critic() -> AbstractContextManager[None]:
    return about("critic.path")


def find_model(
    path: str, weights: bool = False, revision: str | None = None, also: Sequence[str] = ()
) -> Path:
    """The folder that `path` names. From a hub, weights are fetched only when asked for.

    `also` are patterns of further files to fetch.
    """
    patterns = [*_SETTINGS, _WEIGHTS] if weights else _SETTINGS
    return _find(path, [*patterns, *also], revision)


def local_config(path: str) -> Path | None:
    """The folder with a model's config.json, if that needs no download."""
    folder = Path(path).expanduser()
    if (folder / "config.json").is_file():
        return folder
    if not _HUB_NAME.fullmatch(path):
        return None
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # a name that the hub doesn't allow
        cached = try_to_load_from_cache(path, "config.json")
        return Path(cached).parent if isinstance(cached, str) else None
    return None


def hub_commit(path: str, revision: str | None) -> str | None:
    """The commit that a hub model's branch or tag stands for now. None for a folder."""
    if Path(path).expanduser().is_dir():
        return None
    return find_model(path, revision=revision).name  # the hub's cache names a snapshot by it


def _find(path: str, patterns: list[str], revision: str | None) -> Path:
    """A local folder, or the hub's cache once the files that match `patterns` are in it."""
    folder = Path(path).expanduser()
    if folder.is_dir():
        if (folder / "config.json").is_file():
            return folder.resolve()
        if (folder / "adapter_config.json").is_file():
            raise InputError(
                f"model.path: {path} holds only adapters. Name a whole model: the actor's "
                "adapters go in model.lora.path, and others must be merged with peft."
            )
        raise InputError(f"model.path: {path} has no config.json. Name a Hugging Face folder.")
    if folder.exists() or not _HUB_NAME.fullmatch(path):
        raise InputError(f"model.path: {path} is neither a folder nor a name like owner/model.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import disable_progress_bars

    download = partial(snapshot_download, path, revision=revision, allow_patterns=patterns)
    try:
        with nullcontext() if _WEIGHTS in patterns else disable_progress_bars():
            return Path(download())
    except GatedRepoError:
        raise InputError(
            f"model.path: {path} is gated. Accept its licence at https://huggingface.co/{path}, "
            "and run `hf auth login` or set HF_TOKEN."
        ) from None
    except Exception as error:  # the hub client raises its HTTP library's errors too
        # Without the hub, the client opens a cached commit only if told to stay local.
        with suppress(OSError, ValueError):
            return Path(download(local_files_only=True))
        reason = str(error).strip().partition("\n")[0]
        wanted = f"its revision {revision} " if revision else ""
        raise InputError(
            f"model.path: {path} is no folder, and {wanted}could not be downloaded ({reason}). "
            "Check the name; on offline nodes, download it beforehand and give its folder."
        ) from None


def weight_files(folder: Path, spec: ModelSpec) -> StoredWeights:
    """Where each tensor of the table lies. Refuses what the config doesn't explain."""
    weights, _ = _sort_tensors(folder, spec)
    return weights


def carried_files(folder: Path, spec: ModelSpec) -> StoredWeights:
    """The tensors that aren't trained, and that an export must hold, by the files' names."""
    _, carried = _sort_tensors(folder, spec)
    return carried


def carried_note(carried: StoredWeights) -> str:
    """Names the carried tensors, by their first parts."""
    modules = {re.sub(r"^(model\.layers\.\d+|model\.\w+|\w+)\..*", r"\1.*", x) for x in carried}
    return (
        f"{', '.join(sorted(modules))} ({len(carried)} tensors) are not trained, and go into "
        "checkpoints and exports as they are"
    )


def quantization_notes(folder: Path) -> list[str]:
    """What the user of a quantised model should know."""
    settings = read_json(folder / "config.json").get("quantization_config")
    if not settings:
        return []
    return [
        f"the model's {settings['quant_method']} weights are widened to bfloat16 as they load, "
        "and are trained and exported unquantised"
    ]


def _sort_tensors(folder: Path, spec: ModelSpec) -> tuple[StoredWeights, StoredWeights]:
    """The tensors of the table, and those that are carried. It reads only headers."""
    family = family_named(spec.family)
    tensors = read_headers(folder)
    if any(map(is_fp8, tensors.values())):
        tensors = widened(tensors, block_shape(read_json(folder / "config.json")))
    found = family.unpacked(spec, tensors)

    def take(name: str) -> Stored | None:
        present = [each for each in family.file_names(name) if each in found]
        return found.pop(present[0]) if present else None

    weights = {}
    for name, shape in tensor_shapes(spec).items():
        stored = take(name)
        if stored is None or stored.shape != shape:
            actual = f"has shape {stored.shape}" if stored else "is missing"
            raise InputError(
                f"{folder}: {family.file_names(name)[0]} {actual}, and config.json implies "
                f"{shape}. Use the config.json that came with these weights."
            )
        weights[name] = stored
    spare_head = take(HEAD)
    if spare_head and not _starts_alike(spare_head, weights[EMBEDDING]):
        raise InputError(
            f"{folder}: {HEAD} differs from the embedding. Set tie_word_embeddings to false."
        )
    rest = sorted(name for name in found if not family.is_unused(spec, name))
    for name in rest:
        if not family.is_carried(spec, name):
            raise InputError(
                f"{folder} holds {name}, which a {spec.family} model with this config.json lacks. "
                "Use the config.json that came with these weights."
            )
    return weights, {name: found[name] for name in rest}


def read_headers(folder: Path) -> StoredWeights:
    """Every tensor in a folder."""
    paths = [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if index.exists() and not paths[0].exists():
        names = set(read_json(index).get("weight_map", {}).values())
        paths = [folder / name for name in sorted(names)]
    tensors: StoredWeights = {}
    for path in paths:
        try:
            tensors |= tensors_in(path)
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{path} can't be read ({error}). megarl needs the weights as safetensors: "
                "download them again, or convert them with transformers' save_pretrained."
            ) from None
    return tensors


def _starts_alike(head: Stored, embedding: Stored) -> bool:
    """Whether the head's first rows are the embedding's. Some tools save a tied matrix twice."""
    return head.open()[:64].equal(embedding.open()[:64])
