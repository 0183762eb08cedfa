"""The queue of groups, and a trainer rank's requests to split replicas."""

import socket
from contextlib import ExitStack, closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.cluster import mailbox
from megarl.cluster.mailbox import Address, Mailbox, Network
from megarl.config.schema import Rollout
from megarl.data.sample import Key, Sample
from megarl.engines.engine import Request, Sampling
from megarl.errors import RunError
from megarl.rollout.ledger import new_groups
from megarl.rollout.placement import GroupQueue, replica_room
from megarl.rollout.remote.courier import Courier
from megarl.rollout.remote.messages import Finished

NETWORK = Network("127.0.0.1", b"s" * 32)
WAIT = 30


def test_groups_that_all_fit_are_split_evenly():
    queue = GroupQueue(4, room=2, whole=False)
    queue.add(new_groups([7, 8], 3, 10))
    placed = queue.place()[["id", "first", "end", "replica"]].tolist()
    assert placed == [(7, 0, 1, 0), (7, 1, 3, 1), (8, 0, 1, 2), (8, 1, 3, 3)]


@given(st.integers(1, 5), st.none() | st.integers(1, 12), st.randoms(use_true_random=True))
def test_each_group_in_turn_goes_to_the_emptiest_live_replica_with_room(replicas, room, chance):
    queue = GroupQueue(replicas, room, whole=True)
    loads, waiting, count = np.zeros(replicas, int), [], 0
    for _ in range(12):
        size, new = chance.choice([1, 3]), range(count, count := count + chance.randrange(8))
        queue.add(new_groups(new, size, 10))
        waiting += [(group, size) for group in new]
        live = [replica for replica in range(replicas) if chance.random() < 0.8]
        expected = []
        while waiting and live and loads[live].min() < (room or np.inf):
            (group, size), replica = waiting.pop(0), min(live, key=loads.__getitem__)
            loads[replica] += size
            expected.append((group, replica))
        assert queue.place(np.isin(range(replicas), live))[["id", "replica"]].tolist() == expected
        finished = np.array([chance.randint(0, load) for load in loads])
        queue.finish(np.arange(replicas), finished)
        loads -= finished


def test_a_synchronous_split_run_has_no_queue_unless_it_asks_for_one():
    assert replica_room(Rollout(vllm={"max_num_seqs": 8}), 2) == 10
    assert replica_room(Rollout(gpus=2, max_staleness=1), 2) == 640
    assert replica_room(Rollout(gpus=2), 2) is None
    assert replica_room(Rollout(gpus=2, samples_per_replica=5), 2) == 5


@pytest.fixture
def boxes():
    with ExitStack() as stack:
        yield [stack.enter_context(closing(Mailbox(NETWORK))) for _ in range(3)]


def test_a_lost_replicas_requests_move_and_its_late_samples_are_ignored(boxes):
    home, lost, other = boxes
    ids = np.ones(1, np.int32)
    courier = Courier(home)
    courier.follow([lost.address, other.address])
    courier.submit([(Request(Key(4, 0), ids, Sampling(1, ()), 0), 0)])
    assert [command.reply_to for command in lost.receive(WAIT)] == [home.address]
    courier.follow([None, other.address])
    assert [command.requests[0].key for command in other.receive(WAIT)] == [(4, 0)]

    for reward, replica in enumerate((lost, other)):
        sample = Sample(Key(4, 0), ids, ids, ids, ids, reward=reward)
        home.send(home.address, Finished([sample], replica.address))
    assert [sample.reward for sample in courier.poll()] == [1]


def test_messages_keep_their_order_and_another_jobs_are_not_read(boxes):
    sender, receiver, _ = boxes
    with closing(Mailbox(NETWORK._replace(secret=b"x" * 32))) as stranger:
        stranger.send(receiver.address, "of another job")
        messages = [bytes(size) for size in (1_000_000, 1, 70_000)]
        for message in messages:
            sender.send(receiver.address, message)
        received = []
        while len(received) < len(messages):
            received += receiver.receive(WAIT) or ["nothing"]
        assert received + receiver.receive(0.05) == messages


def test_a_broken_connection_loses_no_message_and_repeats_none(boxes, monkeypatch):
    """A relay cuts each connection within a message, and passes on one receipt of several."""
    monkeypatch.setattr(mailbox, "_RETRY_SECONDS", 0)
    sender, receiver, _ = boxes
    messages = [bytes([number]) * 1000 for number in range(8)]
    received = []
    with socket.create_server(("127.0.0.1", 0)) as relay:
        relay.settimeout(WAIT)
        for message in messages:
            sender.send(Address(*relay.getsockname()), message)
        for _ in range(5):
            with relay.accept()[0] as near, socket.create_connection(receiver.address) as far:
                far.sendall(near.recv(3500, socket.MSG_WAITALL))  # three messages and a half
                near.sendall(far.recv(3, socket.MSG_WAITALL)[:1])
                near.shutdown(socket.SHUT_WR)
                while near.recv(2**16):  # until the sender has given this connection up
                    pass
            received += receiver.receive()
    assert received == messages[:7]


def test_a_peer_that_stays_unreachable_is_named(boxes, monkeypatch):
    sender, gone, _ = boxes
    gone.close()
    monkeypatch.setattr(mailbox, "PATIENCE_SECONDS", 0)
    sender.send(gone.address, "hello")
    with pytest.raises(RunError, match=f"can't send to port {gone.address.port} of 127.0.0.1"):
        for _ in range(100 * WAIT):
            sender.receive(0.01)
