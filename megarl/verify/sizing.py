"""The run that `megarl verify` makes of a recipe: the same layout, made small enough to copy."""

from dataclasses import replace

import psutil
import torch

from megarl.cluster.world import World
from megarl.config.algorithm import KL, Algorithm
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.job import Job
from megarl.models.spec import ModelSpec
from megarl.models.splits import check_layout

# For each parameter: the oracle's weights and gradients, the actor with its optimizer's master
# weights, the reference and the engine. Rank 0's host holds fewer.
BYTES_PER_PARAMETER = 24
PROMPT_TOKENS, RESPONSE_TOKENS = 128, 64


def _adapt(config: Config, dp: int) -> Config:
    """One small GRPO update, with a KL term so that the reference takes part."""
    given, prompts = config.algorithm, max(8, 3 * dp)  # with fewer, no rank would share a prompt
    plain = Algorithm(
        loss_aggregation=given.loss_aggregation,
        loss_norm_tokens=given.loss_norm_tokens or config.rollout.stages[0].tokens,
        entropy_coef=given.entropy_coef,
        kl=KL(coef=given.kl.coef or 0.1, estimator=given.kl.estimator),
    )
    return config.replace(
        rollout={"sync_weights": True, "prompts_per_step": prompts, "samples_per_prompt": 3},
        algorithm=plain.model_dump(),
        memory={"offload": "none", "optimizer_step": "gpu", "check": False},
    )


def fit(job: Job, world: World, layers: int | None) -> Job:
    """The job with `layers` layers, or with as many as one device holds."""
    spec, fewest = job.spec, job.layout.pp * job.layout.vpp
    if layers is None:
        room = psutil.virtual_memory().available / world.size
        if world.device.type == "cuda":
            room = torch.cuda.get_device_properties(world.device).total_memory
        room = min(world.gather(room)) * job.config.memory.gpu_fraction
        layers = min(max(layers_that_fit(spec, room), fewest), spec.layers)
    if layers > spec.layers:
        raise InputError(f"--layers is {layers}, and the model has {spec.layers}. Lower it.")
    spec = _shrink(spec, layers, job.config)
    check_layout(job.layout, spec)
    return replace(job, spec=spec, critic=None, config=_adapt(job.config, job.layout.dp))


def _shrink(spec: ModelSpec, layers: int, config: Config) -> ModelSpec:
    """The first `layers` layers. A window that the run would pass is one that the checks pass."""
    spec = spec.up_to(config.max_sequence_tokens)
    if spec.window is None:
        return replace(spec, layers=layers)
    response = min(RESPONSE_TOKENS, config.rollout.stages[0].tokens)
    window = min(spec.window, max(response // 4, 2))
    sliding = tuple(index for index in spec.sliding_layers if index < layers)
    return replace(spec, layers=layers, window=window, sliding_layers=sliding or (layers - 1,))


def layers_that_fit(spec: ModelSpec, room: float) -> int:
    tables = spec.vocab * spec.hidden * (1 if spec.tied else 2)
    layer = spec.total(lambda block: block.parameters) / spec.layers
    return int((0.8 * room / BYTES_PER_PARAMETER - tables) // layer)
