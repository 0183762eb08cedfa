"""Quantised files, widened as they are read."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from megarl.errors import InputError
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec
from megarl.verify.plain import PlainModel, perturb
from tests.support.families import write_family
from tests.support.quantized import FP8, all_tensors, in_fp8, write_copy

DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("model"), "moonlight")


def read(folder):
    return weight_files(folder, read_spec(folder, 1))


def test_a_shard_may_begin_and_end_inside_a_block(source, tmp_path):
    files, values = in_fp8(all_tensors(source))
    folder = write_copy(source, tmp_path / "model", files, quantization_config=FP8)
    matrix = read(folder)[DOWN].open()
    for index in [slice(None), slice(7, 41), (slice(None), slice(36, 72)), slice(None, 99)]:
        assert matrix[index].equal(values[DOWN][index])

    plain = PlainModel(folder, read_spec(folder, 1), torch.float32, 1.0, torch.device("cpu"))
    for name in (DOWN, "model.layers.1.mlp.experts.5.up_proj.weight"):
        assert plain.weight(name).equal(perturb(values[name].float()))


@pytest.mark.parametrize(
    ("settings", "dropped", "message"),
    [
        (FP8, f"{DOWN}_scale_inv", "down_proj.weight is in FP8, and needs"),
        (FP8 | {"weight_block_size": [32, 32]}, None, "is in FP8, and needs"),
        (None, None, "is in FP8, and needs"),
        (FP8 | {"weight_block_size": None}, None, "quantization_config=.* is not implemented"),
        (FP8 | {"weight_block_size": [0, 32]}, None, "quantization_config=.* is not implemented"),
        ({"quant_method": "mxfp4"}, None, "quantization_config=.* is not implemented"),
    ],
)
def test_fp8_without_its_scales_is_refused(source, tmp_path, settings, dropped, message):
    files, _ = in_fp8(all_tensors(source))
    files.pop(dropped, None)
    folder = write_copy(source, tmp_path / "model", files, quantization_config=settings)
    with pytest.raises(InputError, match=message):
        read(folder)


def test_mxfp4_is_widened_as_transformers_does_it(tmp_path):
    source = write_family(tmp_path / "source", "gpt_oss")
    files = all_tensors(source)
    values = dict(files)
    for name in [name for name in files if name.endswith("_proj")]:
        experts, inputs, outputs = files.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 130, blocks.shape[:3], dtype=torch.uint8)
        files |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        values[name] = convert_moe_packed_tensors(blocks, scales)
    settings = {"quantization_config": {"quant_method": "mxfp4"}}
    ours = read(write_copy(source, tmp_path / "model", files, **settings))
    theirs = read(write_copy(source, tmp_path / "widened", values))
    for name, stored in theirs.items():
        index = (slice(3, 7), slice(5, 30))[: len(stored.shape)]
        assert ours[name].open()[index].equal(stored.open()[index]), name

    del files["model.layers.1.mlp.experts.down_proj_scales"]
    with pytest.raises(InputError, match="down_proj_blocks is neither"):
        read(write_copy(source, tmp_path / "cut", files, **settings))
