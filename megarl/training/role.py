"""One model of a run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarl.training.offload import Weights

if TYPE_CHECKING:  # Megatron may be imported only once it is patched
    from megarl.training.learner import Learner
    from megarl.training.network import Network


@dataclass
class Role:
    """A network, the place of its weights, and its optimizer unless it is frozen."""

    network: "Network"
    weights: Weights
    learner: "Learner | None" = None
    replaced: bool = False  # whether frozen weights differ from the files that they came from

    @classmethod
    def trained(cls, learner: "Learner") -> "Role":
        return cls(learner.network, learner.weights, learner)

    @classmethod
    def frozen(cls, network: "Network", offloaded: bool) -> "Role":
        return cls(network, network.place_weights(offloaded))

    @property
    def is_saved(self) -> bool:
        """Whether a checkpoint must hold it."""
        return self.learner is not None or self.replaced
