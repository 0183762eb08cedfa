"""Every change that megarl makes to Megatron-core's behaviour: one a file, with its reason.

Each has a test in tests/test_megatron_patches.py that fails without it.
"""

import importlib
import importlib.metadata
import warnings

TESTED_VERSION = "0.16.1"
_CPU_ONLY = ("cpu_device", "cpu_tensor_type", "cpu_random")
_EVERYWHERE = ("pipeline_shapes", "sparse_embedding", "weight_gradient")
# Warnings about Megatron's own code, on which a user can't act.
_NOISE = (
    "full scope is deprecated",
    "When using .* CUDA_DEVICE_MAX_CONNECTIONS",  # it would also slow the engine beside it
    "The .grad attribute of a Tensor that is not a leaf",
    r"`torch.distributed.\w+_tensor` is deprecated",
)
_applied: set[str] = set()


class UntestedMegatronError(RuntimeError):
    """The installed Megatron is not the version that the patches are written for."""


def check_version() -> None:
    """Refuses any version of Megatron but the tested one."""
    found = importlib.metadata.version("megatron-core")
    if found != TESTED_VERSION:
        raise UntestedMegatronError(
            f"megatron-core {found} is installed, and megarl's patches are tested on "
            f"{TESTED_VERSION} only. Run: pip install megatron-core=={TESTED_VERSION}"
        )


def apply(*, gpu: bool, transformer_engine: bool) -> None:
    """Patches Megatron for the life of the process. Call it before Megatron is imported."""
    check_version()
    names = []
    if not transformer_engine:
        names.append("hide_transformer_engine")
    if not gpu:
        names += _CPU_ONLY
    names += _EVERYWHERE
    with warnings.catch_warnings():
        # Megatron warns of each optional library that it misses; start-up names what is in use.
        warnings.simplefilter("ignore")
        for name in names:
            if name not in _applied:
                importlib.import_module(f"{__name__}.{name}").apply()
                _applied.add(name)
        for module in ("models.gpt.gpt_layer_specs", "optimizer"):
            importlib.import_module(f"megatron.core.{module}")
    for message in _NOISE:
        warnings.filterwarnings("ignore", message)
