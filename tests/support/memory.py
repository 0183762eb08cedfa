"""Updates under memory settings, for the CPU and the GPU tests."""

import torch

from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.memory import Memory
from tests.support.training import stack


def offloaded_steps(world, folder, samples, dtype, backend="torch"):
    """For each setting, the weights before and after three steps with a reset in between."""
    results = {}
    with stack(world, folder, dtype, backend) as s:
        from megarl.training import host_adam
        from megarl.training.actor import Actor

        whole, host_adam.ADAM_CHUNK = host_adam.ADAM_CHUNK, 1001  # several to a matrix, unaligned
        for name, given in {
            "none": {},
            "gpu": {"offload": "all"},
            "host": {"optimizer_step": "host"},
        }.items():
            settings = Optimizer(eps=1e-3, weight_decay=0.5, beta1=0.8, grad_clip=0.1)
            actor = Actor(s.load(), Algorithm(), settings, Memory(**given))
            results["start"] = s.whole(actor.network.parameters)
            for step in range(3):
                if step == 1:
                    actor.reset_optimizer()
                actor.update(s.pack(samples)[0], lr=1e-2)
                actor.weights.park()
            weight = actor.network.parameters[0][1]
            sizes = [x.untyped_storage().nbytes() for x in (weight, weight.main_grad)]
            assert (sizes == [0, 0]) == (name == "gpu")
            actor.weights.fetch()
            results[name] = s.whole(actor.network.parameters)
        host_adam.ADAM_CHUNK = whole
    return results


def assert_same_steps(results, tolerance):
    flat = {k: torch.cat([x.flatten().float() for x in v.values()]) for k, v in results.items()}
    for name in ("gpu", "host"):
        moved = (flat["none"] - flat["start"]).norm()
        assert (flat[name] - flat["none"]).norm() < tolerance * moved, name


def gradients_under(world, folder, samples, squeeze, dtype="float32", backend="torch", **axes):
    """An update's gradients twice: as it comes, and after `squeeze(network)` has taken memory."""
    with stack(world, folder, dtype, backend, **axes) as s:
        from megarl.training.actor import Actor

        actor, results = Actor(s.load(), Algorithm(entropy_coef=0.1), Optimizer()), []
        for first in (True, False):
            (update,) = s.pack(samples, actor.objective.settings, budget=10**6)
            metrics = actor.compute_gradients(update)
            results.append((metrics, s.whole(actor.gradient_shards())))
            if first:
                squeeze(actor.network)
        return *results, actor.recovery.retries, actor.network.recompute
