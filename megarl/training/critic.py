"""The value model's gradient."""

import torch
from megatron.core.distributed import finalize_model_grads
from torch import Tensor

from megarl.algorithms.losses import value_loss
from megarl.config import algorithm
from megarl.data.packing import Pack
from megarl.monitor.progress import Advance, silent
from megarl.training.batch import Update
from megarl.training.learner import Learner
from megarl.training.network import Network


class Critic(Learner):
    role = "critic"

    def __init__(self, network: Network, settings: algorithm.Critic) -> None:
        super().__init__(network, settings.optimizer)
        self._clip = settings.value_clip

    def compute_gradients(self, update: Update, advance: Advance = silent) -> dict[str, float]:
        network = self.network
        sums = torch.zeros(3, dtype=torch.float64, device=network.device)

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            weights, old, returns = (
                network.upload(pack.columns[name]) for name in ("weight", "values", "returns")
            )
            values = network.values(hidden)
            losses, clipped = value_loss(values, old, returns, self._clip)
            sums.add_(torch.stack([weights * losses, clipped.float(), values]).detach().sum(1))
            return (weights * losses).sum()

        self._zero_gradients()
        with torch.enable_grad():
            network.run(self.replicas, update.packs, finish, advance)
        finalize_model_grads(self.replicas)
        loss, clipped, value = self._total(sums).tolist()
        return {
            "critic/vf_loss": loss,
            "critic/vf_clipfrac": clipped / update.response_tokens,
            "critic/vpred_mean": value / update.response_tokens,
        }
