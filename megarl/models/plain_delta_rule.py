"""Keeps transformers' delta nets on their own torch code.

Where fla-core is installed, transformers takes its kernels, in 5.17 even for tensors on a CPU.
They are also the trainer's kernels, so they could not check it, and they round float32 to TF32.
"""


def use_plain_delta_rule() -> None:
    """This holds for every model of transformers' in this process."""
    from transformers.integrations import hub_kernels

    # It has no switch for this, but leaves other packages' kernels out of an exported model.
    hub_kernels.is_torchdynamo_exporting = lambda: True
