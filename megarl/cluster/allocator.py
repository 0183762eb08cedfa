"""The `expandable_segments` option of torch's GPU allocator, beside the user's other options.

Each call passes those too, because torch resets some options that it isn't given.
"""

import os

import torch

# torch reads the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_ON = "expandable_segments:True"
_OFF = "expandable_segments:False"


def start_expandable_segments() -> None:
    """For the trainer, whose packs differ in size, so that fixed segments would fragment."""
    given = next(filter(None, map(_options, _VARIABLES)), [])
    others = [option for option in given if option not in (_ON, _OFF)]
    torch._C._accelerator_setAllocatorSettings(",".join([*others, _ON]))


def stop_expandable_segments() -> None:
    """For vLLM's start: its all-reduce shares buffers by CUDA IPC, which refuses such memory.

    The variables change too, because vLLM reads them to put the option back.
    """
    for variable in reversed(_VARIABLES):
        options = _options(variable)
        if _ON in options:
            options[options.index(_ON)] = _OFF
            os.environ[variable] = ",".join(options)
            torch._C._accelerator_setAllocatorSettings(os.environ[variable])


def _options(variable: str) -> list[str]:
    text = os.environ.get(variable, "").replace(" ", "")
    return text.split(",") if text else []
