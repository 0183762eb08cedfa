"""What vLLM needs of the process that it runs in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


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


@contextmanager
def keeping_config_class(model_type: str) -> Iterator[None]:
    """Gives transformers back its class for this config, which vLLM may replace as it starts.

    transformers can't build Qwen3.5's tower for the trainer from vLLM's class.
    """
    from transformers import CONFIG_MAPPING, AutoConfig

    own_class = CONFIG_MAPPING[model_type]
    yield
    AutoConfig.register(model_type, own_class, exist_ok=True)
