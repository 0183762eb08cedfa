"""An actor, a critic and a reference that train, save and load."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch

from megarl.checkpoint.folder import Team, newest_whole
from megarl.checkpoint.load import load
from megarl.checkpoint.saver import Saver
from megarl.config import algorithm
from megarl.config.memory import Memory
from megarl.models.folder import carried_files, weight_files
from megarl.training.role import Role
from tests.support.models import make_samples
from tests.support.training import stack

SAMPLES = make_samples([(5, [1, 17, 8]), (1, [30, 2]), (12, [3, 3, 9, 21])])


@contextmanager
def training(world, folder, memory=None, frozen=None, freeze_router=False, **axes):
    """`frozen` is the reference's folder. Between calls, offloaded weights are parked."""
    with stack(world, folder, **axes) as s:
        from megarl.reshard.stream import stream_weights
        from megarl.training.actor import Actor
        from megarl.training.critic import Critic
        from megarl.training.learner import Guards

        savers = []

        def settle():
            for made in savers:
                made.settle()

        guards = Guards(before_step=settle)
        memory = Memory(**memory or {})
        settings = algorithm.Optimizer(eps=1e-3, grad_clip=0.1)
        actor = Actor(
            s.load(), algorithm.Algorithm(freeze_router=freeze_router), settings, memory, guards
        )
        values = s.network(s.spec.as_critic(), weight_files(folder, s.spec), "none")
        critic = Critic(values, algorithm.Critic(optimizer={"eps": 1e-3}), memory, guards)
        models = {
            "actor": Role.trained(actor),
            "critic": Role.trained(critic),
            "reference": Role.frozen(s.load(frozen or folder), "reference" in memory.offloaded),
        }

        def park():
            for role in models.values():
                role.weights.park()

        def step(spoil=False, samples=SAMPLES):
            (update,) = s.pack(samples, budget=40)
            for pack in update.packs:
                columns = pack.columns
                columns["returns"] = columns["advantage"]
                columns["values"] = np.zeros_like(columns["advantage"])
                if spoil:
                    columns["advantage"][:] = np.nan
            metrics = actor.update(update, 1e-2) | critic.update(update, 1e-2)
            park()
            return metrics

        def weights():
            found = {}
            for name, role in models.items():
                network = role.network
                role.weights.fetch()
                for bucket in stream_weights(network.parameters, network.spec, s.groups, 10**5):
                    found |= {
                        f"{name}/weight/{k}": t.to("cpu", copy=True) for k, t in bucket.items()
                    }
            park()
            return found

        def saver(root, keep=3, advance=lambda: None):
            carried = carried_files(folder, s.spec)
            savers.append(Saver(root, folder, world, keep, advance, carried))
            return savers[-1]

        def resume(root):
            checkpoint, damage = newest_whole(root, Team(world.rank, world.size, world.gather))
            assert not damage
            load(checkpoint, models, lambda: None)

        park()
        yield SimpleNamespace(
            stack=s, models=models, step=step, weights=weights, saver=saver, resume=resume
        )


def without(models, name):
    return {key: role for key, role in models.items() if key != name}


def save(saver, step, models, score=None):
    saver.start(step, models, {"step": step}, score)
    saver.finish()
    (saved,) = saver.take()
    return saved


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), name
