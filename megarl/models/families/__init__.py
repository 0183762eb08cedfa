"""The model families. Each file here is named after a model_type, and defines `FAMILY`."""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.models.family import Family

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# Fields of config.json that change the maths when they are set.
UNIMPLEMENTED = (
    *EXPERT_COUNTS,
    "quantization_config",
    "attention_dropout",
    "mlp_bias",
    "rope_interleaved",
    "use_mrope",
    "no_rope_layers",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
)


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def family_named(model_type: str) -> "Family":
    return importlib.import_module(f"{__name__}.{model_type}").FAMILY


def family_of(config: dict[str, Any]) -> "Family":
    """The family of a config.json. Refuses any other model_type."""
    if config["model_type"] not in model_types():
        raise not_implemented("model_type", config["model_type"])
    return family_named(config["model_type"])


def refuse_fields(config: dict[str, Any], names: Iterable[str]) -> None:
    for name in names:
        if config.get(name):
            raise not_implemented(name, config[name])


def not_implemented(name: str, value: object) -> InputError:
    return InputError(
        f"{name}={value} is not implemented. "
        f"Use an unquantised model of one of these types: {', '.join(model_types())}."
    )


def unimplemented_but(*names: str) -> tuple[str, ...]:
    """`UNIMPLEMENTED`, less the fields that a family reads, or may ignore."""
    return tuple(name for name in UNIMPLEMENTED if name not in names)
