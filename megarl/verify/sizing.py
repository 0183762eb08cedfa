"""Shrinks a recipe for `megarl verify`: the same layout, small enough for one device to copy."""

from dataclasses import replace

import psutil
import torch

from megarl.cluster.world import World
from megarl.config.algorithm import KL, Algorithm
from megarl.config.schema import Config
from megarl.errors import InputError
from megarl.job import Job, ModelFiles
from megarl.models.adapters import matrices
from megarl.models.peft_folder import Start
from megarl.models.spec import ModelSpec
from megarl.models.splits import check_layout

# For each parameter: the plain model's weights and gradients, the actor with its optimizer's master
# weights, the reference and the engine. Rank 0's host holds fewer.
BYTES_PER_PARAMETER = 24
_TEACHER_BYTES = 12  # likewise: the trainer's copy, and the plain model's two
PROMPT_TOKENS = 128
RESPONSE_TOKENS = 64
_PARAMETER_SHARE = 0.8  # of a device's memory. The rest is for activations


def _one_update_config(config: Config, dp: int) -> Config:
    """The config for one small GRPO update, with a KL term so that the reference takes part."""
    given = config.algorithm
    prompts = max(8, 3 * dp)  # with fewer, no rank would share a prompt
    estimator = given.kl.estimator
    if config.teacher.is_exact and estimator == "exact":  # the recipe has no such term
        estimator = "k3"
    algorithm = Algorithm(
        loss_aggregation=given.loss_aggregation,
        loss_norm_tokens=given.loss_norm_tokens or config.rollout.stages[0].tokens,
        entropy_coef=given.entropy_coef,
        kl=KL(coef=given.kl.coef or 0.1, estimator=estimator),
    )
    return config.replace(
        rollout={"sync_weights": True, "prompts_per_step": prompts, "samples_per_prompt": 3},
        algorithm=algorithm.model_dump(),
        memory={"offload": "none", "optimizer_step": "gpu", "check": False},
    )


def fit(job: Job, world: World, layers: int | None) -> Job:
    """The job with `layers` layers, or with as many as one device holds."""
    spec = job.spec
    with_experts = spec.expert_layers[0] + 1 if spec.router else 1  # so many layers reach them
    with_attention = next(i for i in range(spec.layers) if i not in spec.delta_layers) + 1
    room = min(world.gather(_device_bytes(world))) * job.config.memory.gpu_fraction
    if job.reward_model:
        room -= (2 if world.device.type == "cuda" else 4) * job.reward_model.parameters
    if job.teachers:
        room /= 2
    teachers = [_fit_teacher(job, each, room / len(job.teachers), layers) for each in job.teachers]
    if layers is None:
        stages = job.layout.pp * job.layout.vpp  # each needs a layer
        stages *= max(spec.tower.deep_layers, 1) if spec.tower else 1
        fewest = max(stages, with_experts, with_attention)
        layers = min(max(layers_that_fit(spec, room), fewest), spec.layers)
    if layers > spec.layers:
        raise InputError(f"--layers is {layers}, and the model has {spec.layers}. Lower it.")
    if layers < with_experts:
        raise InputError(f"--layers is {layers}, which leaves no experts. Give {with_experts}.")
    if layers < with_attention:
        raise InputError(f"--layers is {layers}, which leaves no attention. Give {with_attention}.")
    spec = _shrink(spec, layers, job.config)
    check_layout(job.layout, spec)
    config = _one_update_config(job.config, job.layout.dp)
    return replace(
        job, spec=spec, critic=None, teachers=teachers, config=config, adapters=_adapters(job, spec)
    )


def _fit_teacher(job: Job, teacher: ModelFiles, room: float, layers: int | None) -> ModelFiles:
    """The teacher with at most `layers` layers, or with as many as fit in `room` bytes."""
    spec = teacher.spec
    wanted = layers or layers_that_fit(spec, room * BYTES_PER_PARAMETER / _TEACHER_BYTES)
    with_experts = spec.expert_layers[0] + 1 if spec.router else 1
    layers = min(max(wanted, job.layout.pp * job.layout.vpp, with_experts), spec.layers)
    return teacher._replace(spec=_shrink(spec, layers, job.config))


def _adapters(job: Job, spec: ModelSpec) -> dict[str, Start]:
    """The actor's adapters in the layers that are checked."""
    start = job.adapters.get("actor")
    if start is None:
        return {}
    modules = matrices(spec)
    kept = {module: adapter for module, adapter in start.adapters.items() if module in modules}
    if not kept:
        raise InputError(f"The first {spec.layers} layers have no adapter. Raise --layers.")
    return {"actor": start._replace(adapters=kept)}


def _device_bytes(world: World) -> float:
    """This rank's GPU memory, or its share of the host's."""
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().available / world.size


def _shrink(spec: ModelSpec, layers: int, config: Config) -> ModelSpec:
    """The model cut to its first `layers` layers.

    If the run's sequences exceed a sliding window, it is narrowed so that the checks' do too, and
    at least one layer keeps it.
    """
    spec = spec.up_to(config.max_sequence_tokens)
    spec = replace(spec, expert_layers=tuple(i for i in spec.expert_layers if i < layers))
    spec = replace(spec, delta_layers=tuple(i for i in spec.delta_layers if i < layers))
    spec = replace(
        spec, layers_without_rope=tuple(i for i in spec.layers_without_rope if i < layers)
    )
    if spec.window is None:
        return replace(spec, layers=layers)
    response = min(RESPONSE_TOKENS, config.rollout.stages[0].tokens)
    window = min(spec.window, max(response // 4, 2))
    sliding = tuple(index for index in spec.sliding_layers if index < layers)
    return replace(spec, layers=layers, window=window, sliding_layers=sliding or (layers - 1,))


def layers_that_fit(spec: ModelSpec, room: float) -> int:
    """How many of the model's layers the checks can take in `room` bytes."""
    embedding_parameters = spec.vocab * spec.hidden * (1 if spec.tied else 2)
    embedding_parameters += spec.tower.parameters if spec.tower else 0
    layer_parameters = spec.total(lambda block: block.parameters) / spec.layers
    parameters_that_fit = _PARAMETER_SHARE * room / BYTES_PER_PARAMETER
    return int((parameters_that_fit - embedding_parameters) // layer_parameters)
