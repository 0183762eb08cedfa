"""`megarl plan` on the configs of released models."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from megarl.config.load import load_config
from megarl.memory.hardware import GIB, USABLE, Hardware, find_card
from megarl.memory.parameters import parameters
from megarl.memory.placement import placements
from megarl.memory.workload import read_workload
from megarl.models.spec import read_spec


@pytest.fixture
def folders(shared_data):
    return sorted(path.parent for path in shared_data.glob("model_configs/*/config.json"))


def plan(folder, gpus, **fixed):
    work = read_workload(load_config("gsm8k_grpo", [f"model.path={folder}"]))
    return placements(work, Hardware(gpus, 80 * GIB * USABLE, find_card("H100")), fixed)[0]


@pytest.mark.slow
def test_each_gets_a_plan_with_the_parameters_that_transformers_counts(folders):
    for folder in folders:
        spec = read_spec(folder, 1)
        auto = AutoModelForImageTextToText if spec.tower else AutoModelForCausalLM
        with torch.device("meta"):
            model = auto.from_config(AutoConfig.from_pretrained(folder))
        assert parameters(spec) == pytest.approx(model.num_parameters(), rel=1e-3), folder.name
        # Most sizes are fixed, to keep the search short.
        found = plan(folder, 64, cp=1, etp=1, pp=8)
        assert found.fits or folder.name == "DeepSeek-V3", folder.name


@pytest.mark.slow
def test_deepseek_v3_gets_a_layout_on_512_h100s(shared_data):
    found = plan(shared_data / "model_configs/DeepSeek-V3", 512, cp=1, etp=1)
    assert found.fits
    assert found.setup.layout.engine_tp >= 32  # its weights fill 16 GPUs
