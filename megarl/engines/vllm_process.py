"""What vLLM needs of the process that it runs in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

# torch reads the first of these that is set.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def set_import_variables() -> None:
    """Sets what vLLM may read as it is imported."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    # FlashInfer compiles its kernels at their first use, if the node has nvcc.
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
    os.environ.setdefault("VLLM_ALLREDUCE_USE_FLASHINFER", "0")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")


def use_cache_of(device: torch.device) -> None:
    """Gives each device its own compile cache.

    vLLM files compiled code by rank, but that code names a device, which the rank may not have in
    the next run.
    """
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or home / "vllm").expanduser()
    name = f"device{device.index or 0}"
    if root.name != name:
        os.environ["VLLM_CACHE_ROOT"] = str(root / name)


def stop_expandable_segments() -> None:
    """Turns off the user's `expandable_segments`. The trainer turns it on after the engine's start.

    vLLM's all-reduce shares buffers by CUDA IPC, which refuses such memory. The variables change
    too, because vLLM reads them to put the option back.
    """
    for variable in reversed(_ALLOCATOR_VARIABLES):
        options = os.environ.get(variable, "").replace(" ", "").split(",")
        if "expandable_segments:True" in options:
            options[options.index("expandable_segments:True")] = "expandable_segments:False"
            os.environ[variable] = ",".join(options)
            # With the other options, since this call resets some that it isn't given.
            torch._C._accelerator_setAllocatorSettings(os.environ[variable])


@contextmanager
def keeping_config_class(model_type: str) -> Iterator[None]:
    """Gives transformers back its class for this config, which vLLM may replace as it starts.

    transformers can't build Qwen3.5's tower for the trainer from vLLM's class.
    """
    from transformers import CONFIG_MAPPING, AutoConfig

    own_class = CONFIG_MAPPING[model_type]
    yield
    AutoConfig.register(model_type, own_class, exist_ok=True)
