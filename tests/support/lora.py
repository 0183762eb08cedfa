"""PEFT folders that peft writes, and an update with adapters through megarl and through peft."""

import json
import re

import peft
import torch
from safetensors.torch import load_file, save_file

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.lora import Lora
from megarl.models.folder import weight_files
from megarl.models.peft_folder import CONFIG, WEIGHTS, peft_config, peft_tensors, read_start
from megarl.models.spec import read_spec
from tests.support.models import plain_model
from tests.support.training import TEMPERATURE, plain_update, stack

_TEXT_MATRIX = re.compile(r"model\.((language|text)_model\.)?layers\..*proj")
# On most mixtures, peft adds the experts and the router.
ALL_LINEAR = {"target_modules": "all-linear", "target_parameters": None}
ALGORITHM = {"entropy_coef": 0.05, "kl": {"coef": 0.3, "estimator": "exact"}}


def write_adapters(base, folder, **options):
    """Random adapters, by default on every projection and on the experts."""
    model = plain_model(base)
    linear = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    stacks = [name for name, each in model.named_parameters() if each.ndim == 3]
    usual = {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": [name for name in linear if _TEXT_MATRIX.match(name)],
        "target_parameters": [name for name in stacks if name.endswith("proj")] or None,
    }
    peft.get_peft_model(model, peft.LoraConfig(**usual | options)).save_pretrained(folder)
    if options.get("target_modules") != ALL_LINEAR["target_modules"]:
        # peft shortens the list as it saves, and then takes a shared expert for the routed ones.
        peft.LoraConfig(**usual | options).save_pretrained(folder)
    random = torch.Generator().manual_seed(2)
    tensors = load_file(folder / WEIGHTS)
    for name, tensor in tensors.items():
        tensors[name] = 0.07 * torch.randn(tensor.shape, generator=random)
    save_file(tensors, folder / WEIGHTS)
    return folder


def rewritten(base, adapters):
    """A new folder with the same adapters, as megarl reads and then exports them."""
    spec = read_spec(base, 1)
    modules, readers, _ = read_start(Lora(path=str(adapters)), spec)
    folder = adapters.with_name("rewritten")
    folder.mkdir(exist_ok=True)
    save_file(peft_tensors(spec, modules, lambda name: readers[name]()), folder / WEIGHTS)
    (folder / CONFIG).write_text(json.dumps(peft_config(spec, modules)))
    return folder


def peft_model(base, adapters, dtype=torch.float64):
    model = plain_model(base, dtype)
    return peft.PeftModel.from_pretrained(model, adapters, is_trainable=True).to(dtype)


def peft_update(base, adapters, samples):
    """The base is both the reference and the old policy."""
    model = peft_model(base, adapters)
    return plain_update(base, base, samples, ALGORITHM, torch.float64, model)


def adapted_update(world, base, adapters, samples, recompute="none", **axes):
    """The same in megarl. It also returns the weights that an engine would get."""
    with stack(world, base, **axes) as s:
        from megarl.training.actor import Actor
        from megarl.training.adapted_network import AdaptedNetwork, Base

        start = read_start(Lora(path=str(adapters)), s.spec)
        shared = Base(s.spec, weight_files(base, s.spec), s.backend, s.groups, TEMPERATURE)
        settings = Algorithm(**ALGORITHM)
        actor = Actor(AdaptedNetwork(shared, s.spec, start, seed=0), settings, Optimizer())
        actor.network.set_recompute(recompute)
        actor.reference = AdaptedNetwork(shared, s.spec, start._replace(readers={}), seed=0)
        actor.reference.load()
        (update,) = s.pack(samples, settings, 60)
        actor.reference.score(update.packs, "old")
        metrics = actor.compute_gradients(update) | {"norm": actor.gradient_norm()}
        gradients = s.whole(actor.gradient_shards(), actor.network.table)
        merged = s.whole(actor.network.model_shards())
        named = peft_tensors(s.spec, start.adapters, gradients.__getitem__)
        return ((metrics, named), merged) if world.rank == 0 else None
