"""Routing replay: a pack's routes on their way to the routers, and the routers' own way back."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from megarl.cluster.groups import ProcessGroups
from megarl.data.packing import Pack, PackRoutes
from megarl.data.sample import route_dtype
from megarl.models.mixture import router_of
from megarl.models.router import Routing, Tally
from megarl.models.spec import ModelSpec


class Routes:
    """How one network with experts routes its passes."""

    def __init__(
        self, spec: ModelSpec, groups: ProcessGroups, upload: Callable[[np.ndarray], Tensor]
    ) -> None:
        self.layers = spec.stage_expert_layers(groups.layout, groups.pp.rank())
        self.replays = not spec.values  # whether it follows a pack's routes. A critic never does
        self.records = False  # whether it gives its own to a pack that has none
        self.tally: Tally | None = None  # what its passes add to
        self.penalties: Tensor | None = None  # of the balancing loss
        self.z_weight = 0.0  # of each trained token's z-loss
        self._rule = router_of(spec)
        self._groups = groups
        self._upload = upload
        self._recorded: list[tuple[Pack, int, Tensor]] = []  # each with its layer

    def routing(self, pack: Pack) -> Routing:
        """What the routers need for one pass over the pack."""
        own = self._own_tokens(pack)
        routing = Routing(
            self.layers, tally=self.tally, penalties=self.penalties, z_weight=self.z_weight
        )
        if self.replays and pack.routes is not None and self.layers:
            given = pack.routes.experts[own]
            if given.dtype == np.uint16:  # which torch can hardly compute with
                given = given.view(np.int16)
            routing.given = self._upload(given)
            routing.is_given = self._upload(pack.routes.is_known[own, None])
        if self.tally is not None:
            is_trained = np.zeros(len(pack.tokens), bool)
            is_trained[pack.rows] = True
            routing.is_trained = self._upload(is_trained[own, None])
        return routing

    def record(self, pack: Pack, routing: Routing) -> None:
        """After a forward pass, starts to copy its experts to the host, if they are to be kept."""
        if self.records and pack.routes is None:
            for layer, experts in routing.chosen.items():
                self._recorded.append((pack, layer, experts.to("cpu", non_blocking=True)))

    def store_recorded(self) -> None:
        """Gives the packs what `record` copied."""
        if self._recorded and self._groups.world.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        rule = self._rule
        for pack, layer, experts in self._recorded:
            if pack.routes is None:
                shape = (len(pack.tokens), len(self.layers), rule.top_k)
                empty = np.zeros(shape, route_dtype(rule.experts))
                pack.routes = PackRoutes(empty, is_known=np.zeros(len(empty), bool))
            own = self._own_tokens(pack)
            pack.routes.experts[own, self.layers.index(layer)] = experts.numpy()
            pack.routes.is_known[own] = True
        self._recorded.clear()

    def _own_tokens(self, pack: Pack) -> slice:
        """Those of a pack's tokens that this rank's routers see."""
        groups = self._groups
        if not groups.layout.sequence_parallel:
            return slice(None)
        share = len(pack.tokens) // groups.layout.tp
        return slice(groups.tp.rank() * share, (groups.tp.rank() + 1) * share)
