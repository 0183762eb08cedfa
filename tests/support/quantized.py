"""Quantised copies of small models, in the formats that models are released in."""

import json
from itertools import product

import torch
from safetensors.torch import load_file, save_file

BLOCK = (16, 32)  # neither divides every size of the small models


def all_tensors(folder):
    return {k: t for path in folder.glob("*.safetensors") for k, t in load_file(path).items()}


def write_copy(source, target, tensors, **fields):
    target.mkdir()
    save_file({name: t.contiguous() for name, t in tensors.items()}, target / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | fields))
    return target


def in_fp8(tensors):
    """The tensors of an FP8 release, and the values that they stand for."""
    files = dict(tensors)
    values = dict(tensors)
    for name, matrix in tensors.items():
        if "proj" not in name:
            continue
        rows, columns = (
            range(0, size, step) for size, step in zip(matrix.shape, BLOCK, strict=True)
        )
        files[name] = torch.empty_like(matrix, dtype=torch.float8_e4m3fn)
        files[f"{name}_scale_inv"] = scales = torch.empty(len(rows), len(columns))
        values[name] = torch.empty_like(matrix, dtype=torch.bfloat16)
        for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
            block = slice(row, row + BLOCK[0]), slice(column, column + BLOCK[1])
            scales[i, j] = matrix[block].abs().max() / 448
            files[name][block] = (matrix[block] / scales[i, j]).to(torch.float8_e4m3fn)
            values[name][block] = files[name][block].float() * scales[i, j]
    return files, values


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": BLOCK}
