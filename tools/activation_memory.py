"""Each rank's activation memory for one long response, with all ranks as one CP group.

    python tools/tail_workload.py DIR
    python tools/activation_memory.py DIR/model                         # CP1
    tools/ranks_on_one_gpu.sh 4 tools/activation_memory.py DIR/model    # CP4

The figure is the peak of a forward and backward pass above what was allocated before it, so it
includes the head's chunk and the buffers of the exchanges.
"""

import argparse
import gc
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from bench_long import long_sample

from megarl.cluster.layout import Layout
from megarl.cluster.world import join_world
from megarl.config.algorithm import Algorithm, Optimizer
from megarl.config.schema import Model
from megarl.data.sample import Summary
from megarl.data.summaries import Summaries
from megarl.models.backend import choose_backend
from megarl.models.folder import weight_files
from megarl.models.spec import read_spec


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", type=Path)
    parser.add_argument("--tokens", type=int, default=32768, help="in the response")
    parser.add_argument("--backend", default="auto", choices=["auto", "te", "torch"])
    parser.add_argument("--plain-layers", type=int, default=8, help="depth without recompute")
    args = parser.parse_args()
    whole = read_spec(args.model, 1)
    files = weight_files(args.model, whole)
    sample = long_sample(args.tokens, whole.vocab)

    with join_world() as world:
        backend = choose_backend(Model(path="", backend=args.backend), world.device)
        from megarl.cluster.groups import form_groups
        from megarl.training.actor import Actor
        from megarl.training.network import Network
        from megarl.training.packer import Packer

        with form_groups(world, Layout(world.size, cp=world.size)) as groups:
            for layers, recompute in ((args.plain_layers, "none"), (whole.layers, "full")):
                spec = replace(whole, layers=layers)
                network = Network(spec, files, backend, groups, 1.0, recompute)
                actor = Actor(network, Algorithm(), Optimizer())
                pack = Packer(spec, groups, Algorithm(), budget=1)
                own_samples = [sample] if world.rank == 0 else []
                summaries = Summaries.of([Summary.of(sample)])
                (update,) = pack(own_samples, summaries, np.ones(1)).updates
                torch.cuda.empty_cache()
                world.barrier()
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                actor.compute_gradients(update)
                peaks = world.gather((torch.cuda.max_memory_allocated() - before) / 2**30)
                if world.rank == 0:
                    print(
                        f"CP{world.size}, {backend.name}, {layers} layers, recompute {recompute}: "
                        f"{', '.join(f'{peak:.2f}' for peak in peaks)} GiB",
                        flush=True,
                    )
                del network, actor
                gc.collect()


if __name__ == "__main__":
    main()
