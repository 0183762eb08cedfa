"""Which engine a run gets, and what its user should know of that."""

from packaging.version import Version

from megarl.cluster.libraries import installed_version
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.models.backend import HOPPER
from megarl.models.families import family_named
from megarl.models.fp8 import check_fp8_widths
from megarl.models.spec import ModelSpec

FAST_VLLM = "0.26.0"  # the fast engine drives its scheduler and model runner, which change often
OLDEST_VLLM = "0.24.0"
_FLOAT32_LOGITS = "0.26.0"  # the first vLLM that has them
_RAN_ON_A_GPU = {"torch": ("2.11.0",), "vllm": (OLDEST_VLLM, FAST_VLLM)}
_LEAST_TEMPERATURE = 0.01  # vLLM's sampler raises a lower one to this
_FUSED_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


def choose_engine(config: Config, spec: ModelSpec, gpu: bool, starts: bool) -> str:
    """`rollout.engine`, with `auto` decided. One that `starts` and can't run is refused."""
    engine = config.rollout.engine
    if config.rollout.fused_decode is True and starts:
        _check_fused_decode(config, spec, gpu)
    if engine == "embedded" or (engine == "auto" and not gpu):
        return "embedded"
    if not gpu:
        raise InputError(f"rollout.engine={engine} needs a GPU. Use rollout.engine=embedded.")
    if not starts:
        return "vllm" if engine == "auto" else engine
    _check_installed()
    if spec.family == "smolvlm" and not installed_version("num2words"):
        raise InputError("vLLM loads SmolVLM2's processor, which needs num2words. Install that.")
    if config.rollout.fp8:
        _check_fp8(config, spec)
    obstacle = _burst_obstacle(spec)
    if engine == "vllm" and obstacle:
        raise InputError(f"rollout.engine=vllm can't run: {obstacle}. Use rollout.engine=auto.")
    if engine == "vllm_portable" or obstacle:
        _check_portable(config, spec)
        return "vllm_portable"
    return "vllm"


def engine_notes(engine: str, spec: ModelSpec) -> list[str]:
    """The warnings for a run on GPUs that starts this engine."""
    notes = []
    if engine == "vllm_portable":
        reason = _burst_obstacle(spec) or "rollout.engine is vllm_portable"
        notes.append(
            f"bursts are off, because {reason}. vLLM's own sampler takes a token at a time, "
            "which is slower, above all for small models."
        )
        if Version(installed_version("vllm")) < Version(_FLOAT32_LOGITS):
            notes.append(
                f"vLLM before {_FLOAT32_LOGITS} rounds logits to bfloat16, which widens the "
                "log-prob gap."
            )
    libraries = ["torch"] if engine == "embedded" else ["torch", "vllm"]
    untried = [
        f"{name} {installed_version(name)}"
        for name in libraries
        if installed_version(name) not in _RAN_ON_A_GPU[name]
    ]
    if untried:
        notes.append(
            f"megarl has never run on a GPU with {' or '.join(untried)}. Check your recipe with "
            f"`megarl verify`, or install vllm=={FAST_VLLM}, which brings its own torch."
        )
    return notes


def _check_installed() -> None:
    found = installed_version("vllm")
    if not found or Version(found) < Version(OLDEST_VLLM):
        raise InputError(
            f"megarl needs vLLM {OLDEST_VLLM} or newer, and found {found or 'none'}. Install "
            f"vllm=={FAST_VLLM}, or accept far slower generation with rollout.engine=embedded."
        )


def _burst_obstacle(spec: ModelSpec) -> str | None:
    """Why the fast engine can't be used, or None if it can."""
    if not family_named(spec.family).bursts:
        return f"the fast engine can't decode a {spec.family} model"
    found = installed_version("vllm")
    if found != FAST_VLLM:
        return f"the fast engine needs vLLM {FAST_VLLM}, and this is {found}"
    return None


def _check_fp8(config: Config, spec: ModelSpec) -> None:
    """Refuses what vLLM's FP8 layers can't do."""
    if Version(installed_version("vllm")) < Version(FAST_VLLM):
        raise InputError(f"rollout.fp8 needs vLLM {FAST_VLLM} or newer. Install vllm=={FAST_VLLM}.")
    if config.model.dtype == "float32":
        raise InputError("vLLM's FP8 products give bfloat16. Set model.dtype=bfloat16.")
    check_fp8_widths("rollout.fp8", spec, "rollout.tp", config.rollout.tp)


def fuses_decoding(config: Config, spec: ModelSpec, capability: tuple[int, int]) -> bool:
    """`rollout.fused_decode` for the fast engine, with `auto` decided for a card."""
    if config.rollout.fused_decode != "auto":
        return config.rollout.fused_decode
    # The fused step has been timed on no other kind of card.
    return capability[0] == HOPPER and all(_fused_needs(config, spec).values())


def _fused_needs(config: Config, spec: ModelSpec) -> dict[str, bool]:
    """What the fused step needs, and whether each is met."""
    windows = spec.up_to(config.max_sequence_tokens).windows
    return {
        f"one of the families {', '.join(_FUSED_FAMILIES)}": spec.family in _FUSED_FAMILIES,
        "heads of size 16, 32, 64, 128 or 256": spec.head_dim in (16, 32, 64, 128, 256),
        "hidden and MLP sizes that divide by 8": spec.hidden % 8 == 0 and spec.ffn % 8 == 0,
        "no sliding window within a sample": not any(windows),
        "rollout.tp=1": config.rollout.tp == 1,
        "model.dtype=bfloat16": config.model.dtype != "float32",
    }


def _check_fused_decode(config: Config, spec: ModelSpec, gpu: bool) -> None:
    """Refuses what the fused step can't run."""
    is_fast = (
        gpu and config.rollout.engine in ("auto", "vllm") and installed_version("vllm") == FAST_VLLM
    )
    fast = {f"the fast engine, and so a GPU and vLLM {FAST_VLLM}": is_fast}
    for need, is_met in (_fused_needs(config, spec) | fast).items():
        if not is_met:
            raise InputError(f"rollout.fused_decode needs {need}. Set rollout.fused_decode=false.")


def _check_portable(config: Config, spec: ModelSpec) -> None:
    """Refuses what the portable engine can't do."""
    if 0 < config.rollout.temperature < _LEAST_TEMPERATURE:
        raise InputError(
            f"vLLM's sampler would raise rollout.temperature to {_LEAST_TEMPERATURE}, and the "
            "trainer would not. Set it to that, or higher."
        )
    all_slide = all(spec.up_to(config.max_sequence_tokens).windows)
    if spec.router and config.algorithm.replays_engine_routes and all_slide:
        raise InputError(
            "The portable engine can't give routes where every layer has a sliding window. Set "
            "algorithm.routing_replay=trainer."
        )
