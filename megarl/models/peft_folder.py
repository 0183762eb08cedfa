"""PEFT's folder of LoRA adapters: reading one, and the settings and names for writing one."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError

from megarl.cluster.layout import Layout
from megarl.config.lora import Lora
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.adapters import (
    A,
    Adapter,
    Adapters,
    B,
    adapter_table,
    choose_adapters,
    is_router,
    matrices,
    sites,
)
from megarl.models.entry import Shape
from megarl.models.families import family_named
from megarl.models.spec import ModelSpec, read_json
from megarl.models.stored import Stored, tensors_in

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_TENSOR = re.compile(rf"(?:{re.escape(_PREFIX)})?(?P<module>.+)(?P<factor>\.lora_[AB])\.weight")
_LAYERS = re.compile(r"^((language_|text_)?model\.)+layers\.")
_USUAL = 8  # peft's default for r and for lora_alpha
# Fields that are read, that the tensors spell out, or that change nothing in a trained adapter.
# Any other must be empty.
_HARMLESS = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout"),
    *("target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "eva_config", "ensure_weight_tying"),
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping"),
    *("peft_version", "megatron_core", "qalora_group_size", "runtime_config"),
}
_ALLOWED: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The others, such as PiSSA, change the base model's weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal"],
}


class Start(NamedTuple):
    """The adapters that a model starts with."""

    adapters: Adapters
    readers: dict[str, Callable[[], "Tensor"]]  # of each factor. Empty if the adapters are new
    notes: list[str]


class _Pair(NamedTuple):
    """The two tensors of one adapter in the file."""

    module: str  # as the file names it
    a: Stored
    b: Stored


def starting_adapters(
    config: Config, actor: ModelSpec, critic: ModelSpec | None
) -> dict[str, Start]:
    """Of the learners that have adapters, by role. Of a folder, it reads only the headers."""
    starts = {}
    if config.model.lora.is_on:
        starts["actor"] = read_start(config.model.lora, actor)
    if critic and config.critic.lora.is_on:
        starts["critic"] = read_start(config.critic.lora, critic, "critic.lora")
    return starts


def base_notes(settings: Lora, model_path: str) -> list[str]:
    """A note if the folder names another base. Shapes can't tell a model from its tuned version."""
    if not settings.path:
        return []
    base = read_json(Path(settings.path).expanduser() / CONFIG).get("base_model_name_or_path")
    if not base or Path(str(base)).name == Path(model_path).name:
        return []
    return [f"{settings.path} was trained on {base}: check that {model_path} is the same model"]


def read_start(settings: Lora, spec: ModelSpec, key: str = "model.lora") -> Start:
    if not settings.path:
        return Start(choose_adapters(settings, spec, key), {}, [])
    try:
        return _read_folder(Path(settings.path).expanduser(), spec)
    except InputError as error:
        raise InputError(f"{key}.path: {error}") from None


def _read_folder(folder: Path, spec: ModelSpec) -> Start:
    if not (folder / CONFIG).is_file():
        raise InputError(
            f"{folder} has no {CONFIG}. Name a local PEFT folder. `megarl export --adapter` "
            "writes one from a run, and `hf download` fetches one from the hub."
        )
    config = read_json(folder / CONFIG)
    _check_fields(config)
    pairs = _read_pairs(folder / WEIGHTS)
    shapes = matrices(spec)
    adapters = {}
    readers: dict[str, Callable[[], Tensor]] = {}
    try:
        for module, adapter, read in _match(pairs, spec, shapes, partial(_scale, config)):
            adapters[module] = adapter
            readers |= {module + factor: partial(read, factor) for factor in (A, B)}
    except (TypeError, AttributeError, re.error) as error:
        raise InputError(
            f"{CONFIG} has a malformed pattern or rank ({error}). Correct it."
        ) from None
    # peft's all-linear adapts a tower too, and training on text leaves those B's at 0.
    for pair in pairs.values():
        if not adapters or _read_dense(pair, B).any():
            raise InputError(
                f"{folder} adapts {pair.module}, which is no matrix of this language model's "
                "layers. Name the model that it was trained on, or merge it with peft and give "
                "the result as the model."
            )
    adapter_table(spec, Layout(), adapters)  # refuses what can't be computed
    notes = []
    if pairs:
        notes.append(
            f"{len(pairs)} untrained adapters of {folder} lie outside the language model's layers "
            f"and are left out, such as {next(iter(pairs))}"
        )
    if config.get("lora_dropout"):
        notes.append(f"the lora_dropout of {folder} is not used: no model trains with dropout")
    return Start(adapters, readers, notes)


def _check_fields(config: dict[str, Any]) -> None:
    for name, value in config.items():
        is_allowed = value in _ALLOWED[name] if name in _ALLOWED else name in _HARMLESS or not value
        if not is_allowed:
            raise InputError(
                f"{CONFIG} has {name}={value}, which megarl doesn't implement. "
                "Merge the adapters with peft, and give the result as the model."
            )


def _read_pairs(path: Path) -> dict[str, _Pair]:
    """The file's adapters, by the modules' names in a text-only model."""
    try:
        tensors = tensors_in(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} can't be read ({error}). Save the adapters again with peft, as safetensors."
        ) from None
    pairs = {}
    for name in tensors:
        match = _TENSOR.fullmatch(name)
        if not match:
            raise InputError(
                f"{path} holds {name}, which is no factor of an adapter. "
                "Merge the adapters with peft, and give the result as the model."
            )
        names = [name.replace(match["factor"], factor) for factor in (A, B)]
        if not all(each in tensors and len(tensors[each].shape) == 2 for each in names):
            raise InputError(f"{path} lacks one of the matrices {' and '.join(names)}.")
        module = match["module"]
        pairs[_LAYERS.sub("model.layers.", module)] = _Pair(
            module, *map(tensors.__getitem__, names)
        )
    if not any(pair.a.shape[0] for pair in pairs.values()):
        raise InputError(f"{path} holds no adapter. Save it again.")
    return pairs


def _scale(config: dict[str, Any], module: str, rank: int) -> float:
    """Of a module whose tensors have this rank."""

    def setting(field: str, patterns: str) -> Any:
        for pattern, value in (config.get(patterns) or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", x) for x in (module, _target(module))):
                return value
        return config.get(field, _USUAL)

    alpha = setting("lora_alpha", "alpha_pattern")
    if not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise InputError(f"{CONFIG} gives {module} the alpha {alpha!r}. Set a positive number.")
    stated_rank = setting("r", "rank_pattern")
    if module.endswith("experts.gate_up_proj") and rank == 2 * stated_rank:
        alpha *= 2  # as peft does when it joins the adapters of gate_proj and up_proj
    elif rank != stated_rank:
        raise InputError(
            f"The adapter of {module} has rank {rank}, and {CONFIG} says {stated_rank!r}. "
            "Use the config that came with these tensors."
        )
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _target(module: str) -> str:
    """A router is no linear layer since transformers 5, so peft's config names its parameter."""
    return f"{module}.weight" if is_router(module) else module


def _match(
    pairs: dict[str, _Pair],
    spec: ModelSpec,
    shapes: dict[str, Shape],
    scale: Callable[[str, int], float],
) -> Iterator[tuple[str, Adapter, Callable[[str], "Tensor"]]]:
    """Takes each module's adapter out of `pairs`, and yields it with a reader of its factors."""
    tensors: dict[str, list[list[str]]] = {}  # of a module, for each expert
    older_names = {}  # transformers 4 named modules as the files do
    for tensor, site in sites(spec).items():
        name = tensor.removesuffix(".weight")
        if site.expert is None:
            older_names[site.module] = name
        else:
            experts = tensors.setdefault(site.module, [[] for _ in range(shapes[site.module][0])])
            experts[site.expert].append(name)

    for module, shape in shapes.items():
        if len(shape) == 2:
            if pair := pairs.pop(module, None) or pairs.pop(older_names[module], None):
                rank = _rank(pair, shape)
                yield module, Adapter(rank, scale(pair.module, rank)), partial(_read_dense, pair)
        elif pair := _take_stacked(pairs, module, shape):
            rank = _rank(pair, shape[1:]) // shape[0]
            owner = pair.module.removesuffix(".base_layer")
            adapter = Adapter(rank, scale(f"{owner}.{module.rpartition('.')[2]}", rank))
            yield module, adapter, partial(_read_stacked, pair, shape[0], _turns(spec, module))
        elif singles := _take_singles(pairs, tensors.get(module, [])):
            parts = len(singles[0])
            each = [pair for expert in singles for pair in expert]
            ranks = [_rank(pair, (shape[1] // parts, shape[2])) for pair in each]
            kinds = {(r, scale(pair.module, r)) for pair, r in zip(each, ranks, strict=True)}
            if len(kinds) > 1:
                raise InputError(f"The adapters of {module} differ in rank or alpha.")
            rank, common_scale = kinds.pop()
            yield module, Adapter(rank * parts, common_scale), partial(_read_singles, singles)


def _rank(pair: _Pair, matrix: Shape) -> int:
    rank = pair.a.shape[0]
    if not rank or (pair.a.shape, pair.b.shape) != ((rank, matrix[1]), (matrix[0], rank)):
        raise InputError(
            f"The adapter of {pair.module} has the shapes {pair.b.shape} and {pair.a.shape}, and "
            f"that matrix {matrix}. Name the model that it was trained on."
        )
    return rank


def _take_stacked(pairs: dict[str, _Pair], module: str, shape: Shape) -> _Pair | None:
    """PEFT names an adapter of stacked experts by how deep it is wrapped. Its shape tells more."""
    owner = module.rpartition(".")[0]
    for name in (f"{owner}.base_layer", owner):
        pair = pairs.get(name)
        if not pair or pair.a.shape[0] % shape[0]:
            continue
        if (pair.b.shape[0], pair.a.shape[1]) == shape[1:]:
            return pairs.pop(name)
    return None


def _take_singles(pairs: dict[str, _Pair], experts: list[list[str]]) -> list[list[_Pair]]:
    """The older form, in which each matrix of each expert has an adapter."""
    names = [name for expert in experts for name in expert]
    missing = [name for name in names if name not in pairs]
    if missing == names:
        return []
    if missing:
        raise InputError(
            f"{missing[0]} has no adapter. All of a layer's experts need one, or none, and a gate "
            "needs one if its up projection has."
        )
    return [[pairs.pop(name) for name in expert] for expert in experts]


def _read_dense(pair: _Pair, factor: str) -> "Tensor":
    return (pair.a if factor == A else pair.b).open()[:]


def _turns(spec: ModelSpec, module: str) -> int:
    """How many matrices' outputs alternate in transformers' stack. Here they follow each other."""
    alternates = family_named(spec.family).transposed_stacks and module.endswith("gate_up_proj")
    return 2 if alternates else 1


def _read_stacked(pair: _Pair, experts: int, turns: int, factor: str) -> "Tensor":
    values = _read_dense(pair, factor)
    if factor == A:
        return values.unflatten(0, (experts, -1))
    values = values.unflatten(0, (-1, turns)).transpose(0, 1).flatten(0, 1)
    return values.unflatten(1, (-1, experts)).permute(2, 0, 1)


def _read_singles(experts: list[list[_Pair]], factor: str) -> "Tensor":
    """A gate's and an up projection's adapters become one of twice the rank, as in PEFT."""
    import torch

    def join(pairs: list[_Pair]) -> "Tensor":
        parts = [_read_dense(pair, factor) for pair in pairs]
        return torch.cat(parts) if factor == A else torch.block_diag(*parts)

    return torch.stack([join(pairs) for pairs in experts])


def _name_in_peft(spec: ModelSpec, module: str) -> str:
    """In transformers, a language model that has a tower beside it lies one level deeper."""
    names = family_named(spec.family).file_names(module)
    if names[0] == module and not spec.tower:
        return module
    return next(name for name in names if name.startswith("model.") and name != module)


def peft_config(spec: ModelSpec, adapters: Adapters) -> dict[str, Any]:
    """The fields of a folder's config that describe these adapters."""
    shapes = matrices(spec)
    ((usual, _),) = Counter(adapters.values()).most_common(1)
    names = {module: _target(_name_in_peft(spec, module)) for module in adapters}
    linear = [module for module in adapters if len(shapes[module]) == 2 and not is_router(module)]
    unusual = {re.escape(names[m]): each for m, each in adapters.items() if each != usual}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": usual.rank,
        "lora_alpha": _alpha(usual),
        "rank_pattern": {name: each.rank for name, each in unusual.items()},
        "alpha_pattern": {name: _alpha(each) for name, each in unusual.items()},
        "target_modules": [names[module] for module in linear],
        "lora_dropout": 0.0,
        "bias": "none",
        "use_rslora": False,
        "inference_mode": True,
    }
    parameters = [names[module] for module in adapters if module not in linear]
    return config | {"target_parameters": parameters} if parameters else config


def _alpha(adapter: Adapter) -> float:
    alpha = round(adapter.scale * adapter.rank, 10)
    return int(alpha) if alpha == int(alpha) else alpha


def peft_tensors(
    spec: ModelSpec, adapters: Adapters, read: Callable[[str], "Tensor"]
) -> dict[str, "Tensor"]:
    """The content of a folder's weights. `read` gives a factor by its name here."""
    tensors = {}
    for module in adapters:
        name = _name_in_peft(spec, module)
        a = read(module + A)
        b = read(module + B)
        if a.ndim == 3:
            name, _, matrix = name.rpartition(".")
            if matrix == "gate_up_proj" and module.replace(matrix, "down_proj") in adapters:
                name += ".base_layer"
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
            b = b.unflatten(0, (_turns(spec, module), -1)).transpose(0, 1).flatten(0, 1)
        tensors[f"{_PREFIX}{name}{A}.weight"] = a.contiguous()
        tensors[f"{_PREFIX}{name}{B}.weight"] = b.contiguous()
    return tensors
