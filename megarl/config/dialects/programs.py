"""What a few programs would do, where that is known without running them."""

import os
import re

_OTHER_VENDORS = re.compile(
    r"torch_(npu|mlu|musa)|torch\.(npu|xpu)|(npu|rocm|amd|xpu|hl)-smi|rocminfo|/dev/(davinci|kfd)"
)
_NVIDIA = re.compile(r"nvidia-smi|/dev/nvidia|torch\.cuda\.is_available")
_SILENT_STATUS = {"true": True, ":": True, "false": False, "cd": True}


def probe(words: list[str]) -> bool | None:
    """Whether a test for an accelerator succeeds beside NVIDIA GPUs. None: it is no such test."""
    text = " ".join(words)
    if words[0] in ("echo", "printf") or any("." in word and "=" in word for word in words):
        return None
    if _OTHER_VENDORS.search(text):
        return False
    return True if _NVIDIA.search(text) else None


def status(words: list[str]) -> bool | None:
    """Whether a command succeeds. None: only running it would tell."""
    return True if words[0] == "echo" else _SILENT_STATUS.get(words[0])


def output(words: list[str], folder: str) -> str | None:
    """What a command prints when it runs in `folder`. None: only running it would tell."""
    program, *arguments = words
    operands = [argument for argument in arguments if argument != "--"]
    match [program, *operands]:
        case ["echo", *texts] if not any(text.startswith("-") for text in texts[:1]):
            return " ".join(texts) + "\n"
        case ["pwd"] | ["pwd", "-P"]:
            return folder + "\n"
        case ["dirname", path]:
            return (os.path.dirname(path.rstrip("/")) or ".") + "\n"
        case ["basename", path]:
            return os.path.basename(path.rstrip("/")) + "\n"
        case ["basename", path, suffix]:
            return os.path.basename(path.rstrip("/")).removesuffix(suffix) + "\n"
        case ["realpath", path] | ["readlink", "-f", path]:
            return os.path.realpath(os.path.join(folder, path)) + "\n"
    return "" if program in _SILENT_STATUS else None
