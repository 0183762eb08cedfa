"""The value model's gradient."""

import torch
from torch import Tensor

from megarl.algorithms.losses import value_loss
from megarl.config import algorithm
from megarl.config.memory import Memory
from megarl.data.packing import Pack
from megarl.monitor.progress import Advance
from megarl.training.batch import Batch, Update
from megarl.training.learner import Guards, Learner
from megarl.training.network import Network


class Critic(Learner):
    """The value model, trained on the returns."""

    role = "critic"

    def __init__(
        self,
        network: Network,
        settings: algorithm.Critic,
        memory: Memory | None = None,
        guards: Guards | None = None,
    ) -> None:
        super().__init__(network, settings.optimizer, memory, guards)
        self._clip = settings.value_clip

    def updates_in(self, batch: Batch) -> list[Update]:
        return batch.critic_updates

    def _accumulate(self, update: Update, advance: Advance) -> Tensor:
        network = self.network
        sums = torch.zeros(3, dtype=torch.float64, device=network.device)

        def finish(pack: Pack, hidden: Tensor) -> Tensor:
            weights = network.upload(pack.columns["weight"])
            old_values = network.upload(pack.columns["values"])
            returns = network.upload(pack.columns["returns"])
            values = network.values(hidden)
            losses, clipped = value_loss(values, old_values, returns, self._clip)
            sums.add_(torch.stack([weights * losses, clipped.float(), values]).detach().sum(1))
            return (weights * losses).sum()

        with torch.enable_grad():
            network.run(self.replicas, update.packs, finish, advance)
        return sums

    def _metrics(self, totals: Tensor, update: Update) -> dict[str, float]:
        loss, clipped, value = totals.tolist()
        return {
            "critic/vf_loss": loss,
            "critic/vf_clipfrac": clipped / update.response_tokens,
            "critic/vpred_mean": value / update.response_tokens,
        }
