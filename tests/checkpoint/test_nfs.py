"""Retention where a node remembers the names that it has missed, as NFS does by default."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from megarl.checkpoint import folder
from megarl.checkpoint.disk import write_file
from megarl.checkpoint.folder import STATE, Team
from megarl.checkpoint.manifest import DamagedError, read_manifest, write_manifest
from megarl.checkpoint.retention import CheckpointStore


def test_old_checkpoints_are_deleted_though_a_node_is_slow_to_see_new_ones(tmp_path, monkeypatch):
    node = threading.local()
    barrier = threading.Barrier(2, timeout=30)
    values = [None, None]
    missed = set()

    def read_through_nfs(path):
        if node.rank == 1 and (path in missed or not path.exists()):
            missed.add(path)
            raise DamagedError("it is missing")
        return read_manifest(path)

    def gather(value):
        values[node.rank] = value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def save_as_the_saver_does(rank, steps):
        node.rank = rank
        store = CheckpointStore(tmp_path, 2, Team(rank, 2, gather))
        for step in steps:
            assert store.verified(store.path(step)) is None
            if rank == 0:
                draft = store.draft(step)
                draft.mkdir()
                write_manifest(draft, step, None, {}, {STATE: write_file(draft / STATE, [b"{}"])})
                store.publish(step, old_is_damaged=True)
            store.mark_whole(step)
            for path in store.surplus(step):
                store.delete(path)

    monkeypatch.setattr(folder, "read_manifest", read_through_nfs)
    with ThreadPoolExecutor(2) as pool:
        for steps in (range(1, 7), range(7, 10)):  # a run, and its resume
            list(pool.map(save_as_the_saver_does, (0, 1), (steps, steps)))
            assert sorted(os.listdir(tmp_path)) == [f"step_{step}" for step in steps[-2:]]
