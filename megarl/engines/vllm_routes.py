"""Takes the routes of vLLM's forward passes to the host, without waiting for the GPU."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.kv_cache_interface import FullAttentionSpec

from megarl.data.sample import route_dtype
from megarl.engines.route_log import Passes, RouteLog


class RouteRecorder:
    """Fills `log` from `worker`, which is a `RoutingWorker`."""

    def __init__(self, worker: Any, experts: int) -> None:
        runner = worker.model_runner
        cache = runner.kv_cache_config
        specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
        # Sliding layers give up their old blocks. If all slide, the prefix cache is off.
        full = [index for index, spec in enumerate(specs) if isinstance(spec, FullAttentionSpec)]
        self._group = full[0] if full else 0
        self._runner = runner
        self._chosen = worker.chosen
        self._dtype = route_dtype(experts)
        self._routes: list[Tensor] = []
        self._slots: list[Tensor] = []
        block_size = specs[self._group].block_size
        self.log = RouteLog(cache.num_blocks, block_size, self._chosen.shape[1:], self._dtype)

    def note_pass(self, batch: Any) -> None:
        """Copies the routes and KV slots of the pass just queued, which the next overwrites."""
        slots = self._runner.block_tables.slot_mappings[self._group]
        self._routes.append(self._chosen[: batch.num_tokens].clone())
        self._slots.append(slots[: batch.num_tokens].clone())

    def download(self, scheduled: Any, batch: Any) -> Passes:
        """The passes noted so far. The arrays are filled once the GPU has got this far."""
        routes = torch.stack(self._routes).to("cpu", non_blocking=True)
        slots = torch.stack(self._slots).to("cpu", non_blocking=True)
        self._routes = []
        self._slots = []
        return Passes(
            request_ids=batch.req_ids,
            starts=batch.num_computed_tokens_np.tolist(),
            bounds=batch.query_start_loc_np.tolist(),
            routes=routes.numpy().view(self._dtype),
            slots=slots.numpy(),
            blocks={new.req_id: new.block_ids[self._group] for new in scheduled.scheduled_new_reqs},
        )
