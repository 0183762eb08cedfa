"""FP8's rounding, from a table of its numbers."""

import torch

# E4M3: eight steps of 1/512, then eight to each power of two, up to 448.
_NORMAL = [(8 + step) * 2.0 ** (power - 3) for power in range(-6, 9) for step in range(8)]
NUMBERS = torch.tensor([step / 512 for step in range(8)] + _NORMAL[:-1])


def round_by_table(matrix):
    """Each value as the nearest number, where a row's largest is 448. Ties go to the even one."""
    scale = matrix.abs().amax(-1, keepdim=True) / 448
    scaled = (matrix.abs() / scale).contiguous()
    halfway = (NUMBERS[1:] + NUMBERS[:-1]) / 2
    lower = torch.bucketize(scaled, halfway)
    upper = torch.bucketize(scaled, halfway, right=True)
    nearest = torch.where(lower % 2 == 0, lower, upper)
    return NUMBERS[nearest] * scale * matrix.sign()


@torch.no_grad()
def round_model(model, tp=1):
    """Rounds a transformers model's projections, as the shards of `tp` ranks."""
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            is_cut_by_columns = "o_proj" in name or "down_proj" in name
            for shard in weight.chunk(tp if is_cut_by_columns else 1, dim=-1):
                shard.copy_(round_by_table(shard))
    return model
