"""Which models, layouts and cards can compute in FP8."""

from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.spec import ModelSpec

ALIGNMENT = 16  # numbers. Each side of an FP8 product must be a multiple of this
_ADA = (8, 9)  # the first compute capability with FP8
# megarl writes vLLM's FP8 matrices itself. These families' classes in 0.26.0 have been read.
ROLLOUT_FAMILIES = (
    "llama", "mistral", "qwen2", "qwen3", "granite",
    "granitemoe", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe", "glm4_moe",
)  # fmt: skip


def check_fp8_model(config: Config, spec: ModelSpec) -> None:
    """Refuses a model for which one of the two keys can't work."""
    if config.rollout.fp8 and spec.family not in ROLLOUT_FAMILIES:
        raise InputError(
            f"rollout.fp8 can't quantise a {spec.family} model. Remove it, or use one of "
            f"{', '.join(ROLLOUT_FAMILIES)}."
        )
    if config.model.fp8 and (spec.delta_layers or spec.latent):
        raise InputError(
            f"model.fp8 can't train the attention of a {spec.family} model. Remove it."
        )
    if config.model.fp8:
        check_fp8_widths("model.fp8", spec, "parallel.tp", config.parallel.tp)


def check_fp8_widths(key: str, spec: ModelSpec, tp_key: str, tp: int) -> None:
    """Refuses `key` if a rank's part of a matrix doesn't suit FP8's kernels."""
    misfit = unaligned_width(spec, tp)
    if misfit:
        fix = f"Lower {tp_key}, or remove {key}" if tp > 1 else "Remove it"
        raise InputError(
            f"{key} needs widths that are multiples of {ALIGNMENT}, and {misfit}. {fix}."
        )


def unaligned_width(spec: ModelSpec, tp: int) -> str | None:
    """Names a width that doesn't suit FP8's kernels on so many TP ranks, if there is one."""
    has_mlp = len(spec.expert_layers) < spec.layers
    widths = {
        "the hidden size": spec.hidden,
        "a head": spec.head_dim,
        "a rank's part of QKV": (spec.heads + 2 * spec.kv_heads) * spec.head_dim // tp,
        "a rank's part of the MLP": spec.ffn // tp if has_mlp else 0,
        "a rank's part of the shared expert": spec.shared_ffn // tp,
    }
    for name, width in widths.items():
        if width % ALIGNMENT:
            return f"{name} is {width}"
    return None


def check_fp8_card(key: str, capability: tuple[int, int]) -> None:
    """Refuses `key` on a card of this compute capability if it has no FP8."""
    if capability < _ADA:
        raise InputError(
            f"{key} needs a GPU with FP8, such as an L40S or an H100. This one has compute "
            f"capability {capability[0]}.{capability[1]}, and FP8 begins at 8.9. Remove it."
        )
