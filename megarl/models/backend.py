"""Which layers and attention kernel a run uses, and why."""

import importlib
import importlib.util
from dataclasses import dataclass
from typing import Literal

import torch

import megatron_patches
from megarl.cluster.libraries import installed_version
from megarl.config.schema import Model
from megarl.errors import InputError
from megarl.models.fp8 import check_fp8_card

Kernel = Literal["Triton", "Transformer Engine", "FlashAttention (torch)", "SDPA (torch)"]
_AMPERE = 8  # compute capability
# On other cards cuDNN has no packed attention, and Transformer Engine's fallback is quadratic.
_CUDNN_PACKS = (9, 10)
HOPPER = 9
_TRITON_HEADS = (64, 128)  # the sizes for which our kernel's tiles are tuned
# Of its backward pass. On Hopper that takes wider heads too, but gave NaN for a pack with 256.
_CUDNN_HEAD_LIMIT = 128
_QUACK = "0.6.3"  # its interface changes between releases


@dataclass(frozen=True)
class Backend:
    """The library whose layers a run uses, its attention kernel, and its type of number."""

    name: Literal["te", "torch"]
    reason: str  # for the choice of `name`, in words
    attention: Kernel  # the usual one. `kernel_for` gives a layer's
    dtype: torch.dtype
    fp8: bool = False  # whether Transformer Engine's linear layers multiply in it
    fused_mlp: bool = False  # whether QuACK's products may take the dense MLPs


def choose_backend(model: Model, device: torch.device) -> Backend:
    """Chooses the back end, and patches Megatron to suit. Call it before Megatron is imported."""
    gpu = device.type == "cuda"
    half = model.dtype == "bfloat16" or (model.dtype == "auto" and gpu)
    if gpu and half and torch.cuda.get_device_capability(device)[0] < _AMPERE:
        raise InputError("bfloat16 needs an Ampere GPU or newer. Set model.dtype=float32.")
    obstacle = "as set" if model.backend == "torch" else _te_obstacle(gpu, half)
    if model.backend == "te" and obstacle:
        raise InputError(f"model.backend=te can't run: {obstacle}. Use model.backend=torch.")
    if model.fp8 and gpu:
        check_fp8_card("model.fp8", torch.cuda.get_device_capability(device))
    if model.fp8 and obstacle:
        cause = "model.backend is torch" if model.backend == "torch" else obstacle
        raise InputError(f"model.fp8 needs Transformer Engine's layers: {cause}. Remove it.")
    try:
        megatron_patches.apply(gpu=gpu, transformer_engine=not obstacle)
    except megatron_patches.UntestedMegatronError as error:
        raise InputError(str(error)) from None
    attention: Kernel = "FlashAttention (torch)" if gpu and half else "SDPA (torch)"
    dtype = torch.bfloat16 if half else torch.float32
    fused_mlp = model.fused_mlp and gpu and half and not model.fp8 and _runs_quack(device)
    if obstacle:
        return Backend("torch", obstacle, attention, dtype, fused_mlp=fused_mlp)
    if torch.cuda.get_device_capability(device)[0] in _CUDNN_PACKS:
        attention = "Transformer Engine"
    reason = "as set" if model.backend == "te" else "installed"
    return Backend("te", reason, attention, dtype, model.fp8, fused_mlp)


def kernel_for(usual: Kernel, head_dim: int, window: int | None, sinks: bool = False) -> Kernel:
    """A layer's attention kernel: ours where it is faster, or else the back end's if it can."""
    if usual == "SDPA (torch)":
        return usual
    if sinks:  # they need the kernel's log-sum-exp
        return "FlashAttention (torch)"
    if window:  # Transformer Engine keeps cuDNN 9.14 from windows over more than 1,024 keys
        return "FlashAttention (torch)"
    if head_dim > _CUDNN_HEAD_LIMIT:
        return "FlashAttention (torch)"
    is_hopper = torch.cuda.get_device_capability()[0] == HOPPER
    return "Triton" if is_hopper and head_dim in _TRITON_HEADS else usual


def _runs_quack(device: torch.device) -> bool:
    is_hopper = torch.cuda.get_device_capability(device)[0] == HOPPER
    return is_hopper and installed_version("quack-kernels") == _QUACK


def _te_obstacle(gpu: bool, half: bool) -> str | None:
    """Why Transformer Engine can't be used, or None if it can."""
    if not gpu:
        return "no GPU"
    if not half:
        return "Transformer Engine would round float32 products to TF32"
    if importlib.util.find_spec("transformer_engine") is None:
        return "Transformer Engine is not installed"
    try:
        importlib.import_module("transformer_engine.pytorch")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        return f"Transformer Engine fails to import: {error}"
    return None
