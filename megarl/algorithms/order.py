"""The order in which a step uses its models, from which offloading and the plan follow.

A model's role is its name in settings, tags and checkpoints: `actor`, `reference`, `critic` or
`teacher`. Further teachers are `teacher_2` and so on.
"""

from typing import NamedTuple

from megarl.config.schema import Config
from megarl.config.teacher import TEACHER

POLICY = "actor"  # the role whose weights the engines get


class Pass(NamedTuple):
    """A forward pass of one role over the batch, which fills a column of the packs."""

    role: str
    column: str
    phase: str  # as in timing_s/PHASE


class Training(NamedTuple):
    """One role's updates in a step."""

    role: str
    epochs: int
    idle_steps: int = 0  # the run's first steps, in which it doesn't learn
    beside: tuple[str, ...] = ()  # the frozen roles that run inside its updates


class Order(NamedTuple):
    """What a step runs, first to last. Frozen roles go first, and then leave the GPU."""

    frozen_passes: list[Pass]
    trained_passes: list[Pass]
    trainings: list[Training]

    @property
    def frozen(self) -> list[str]:
        """The roles that never learn."""
        beside = [role for training in self.trainings for role in training.beside]
        return [forward.role for forward in self.frozen_passes] + beside

    @property
    def learners(self) -> list[str]:
        return [training.role for training in self.trainings]


def step_order(config: Config) -> Order:
    """The passes and updates that this config's algorithm needs in a step."""
    algorithm = config.algorithm
    frozen_passes = []
    trained_passes = [] if algorithm.supervised else [Pass("actor", "old", "old_log_prob")]
    trainings = []
    actor = Training("actor", algorithm.epochs)

    if algorithm.kl.coef and algorithm.kl.estimator == "exact":
        actor = actor._replace(beside=("reference",))
    elif algorithm.kl.coef:
        frozen_passes.append(Pass("reference", "reference", "ref"))

    if config.teacher.is_exact:
        actor = actor._replace(beside=(*actor.beside, *config.teacher.roles))
    else:
        frozen_passes += [Pass(role, TEACHER, TEACHER) for role in config.teacher.roles]

    if algorithm.has_critic:
        trained_passes.append(Pass("critic", "values", "values"))
        trainings.append(Training("critic", config.critic.epochs or algorithm.epochs))
        actor = actor._replace(idle_steps=config.critic.warmup_steps)

    # The actor is last, so that its weights are still on the GPU when the engines need them.
    return Order(frozen_passes, trained_passes, [*trainings, actor])
