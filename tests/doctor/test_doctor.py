"""The doctor on real ranks, each of which poses as a host. tools/check_doctor.sh has real ones."""

import json
import os
import pickle
import signal
import socket
import time
from contextlib import closing

import psutil
import pytest

from megarl.cluster import preflight
from megarl.cluster.local import free_port
from megarl.doctor import folder, network, nodes
from megarl.doctor.checks import OFFERED
from megarl.doctor.findings import Report
from megarl.doctor.messages import read_answer, read_order
from megarl.doctor.probe import Failure, Probe
from megarl.doctor.ranks import Member, connect
from tests.support.processes import megarl

GIB = 2**30
HOSTS = [Member(rank, 0, f"n{rank}") for rank in range(5)]


def as_hosts():
    rank = os.environ["RANK"]
    os.environ["LOCAL_RANK"] = "0"
    socket.gethostname = lambda: f"n{rank}"
    return int(rank)


def with_faults():
    rank = as_hosts()
    if rank == 0:  # the head is judged like any other
        version = preflight._version
        preflight._version = lambda name: "1.0" if name == "torch" else version(name)
    if rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "nowhere"
        folder.os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    if rank == 2:
        os.environ["SLURM_MEM_PER_NODE"] = "512"
        folder.fcntl.flock = lambda *_: None


def with_lost_ranks():
    rank = as_hosts()
    if rank == 1:
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))  # so that the others aren't ended
        nodes.choose = lambda _: os.kill(os.getppid(), signal.SIGUSR1)
    if rank == 2:
        os._exit(0)


def findings(done):
    found = json.loads(done.stdout)["findings"]
    return {(each["check"], each["place"]): each["text"] for each in found}


def test_a_machine_without_gpus_passes(tmp_path):
    done = megarl("doctor", f"--dir={tmp_path}/new", ranks=2)
    for words in ("2 of 2, on 1 node", "CPU set-up", "B/s in an all-reduce", "No problem found"):
        assert words in done.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_fault_is_named_with_its_host(tmp_path):
    arguments = ("doctor", "--json", "--wait=12", f"--dir={tmp_path}")
    found = findings(megarl(*arguments, ranks=3, status=1, before=with_faults))
    assert "its torch is 1.0" in found["versions", "n0"]
    assert "crashed" in found["folder", "n1"]
    assert "sees no locks" in found["folder", "n2"]
    assert "only 0.5 GiB" in found["memory", "n2"]
    assert [place for check, place in found if check == "gloo"] == ["n1 (rank 1)"]


@pytest.mark.slow
def test_ranks_that_never_come_or_die_are_named(tmp_path):
    arguments = ("doctor", "--json", "--wait=5", f"--dir={tmp_path}")
    found = findings(megarl(*arguments, ranks=3, status=1, before=with_lost_ranks))
    assert "stopped answering" in found["ranks", "n1 (rank 1)"]
    assert "didn't reach rank 0" in found["ranks", "rank 2"]


def test_the_store_of_local_ranks_listens_on_loopback_alone(monkeypatch):
    port = free_port()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", port)
    store = connect(5, serve=True)
    store.set("key", "value")
    assert connect(5).get("key") == b"value"
    listening = [each.laddr for each in psutil.Process().net_connections() if not each.raddr]
    assert [each.ip for each in listening if each.port == int(port)] == ["127.0.0.1"]


def test_a_message_is_plain_data_that_names_an_offered_check():
    order = read_order(b'["getpid", [], 5]')
    assert order.run(OFFERED) == Failure("its megarl has no check getpid")
    with pytest.raises(ValueError, match="no message of this megarl's doctor"):
        read_order(pickle.dumps(0))
    assert read_answer(b"[[3, 2, 1], null]", nodes.host_memory).shared_bytes == 2
    for strange in (pickle.dumps(nodes.HostMemory(3, 2, 1)), b'[["much", 2, 1], null]'):
        assert isinstance(read_answer(strange, nodes.host_memory), Failure)
    card = read_answer(b'[["H100", 8, 1, 2, 700.5], null]', nodes.try_gpu)
    assert isinstance(card, nodes.Gpu)


def test_a_check_that_hangs_is_given_up():
    with closing(Probe(lambda: time.sleep(600), 0.2)) as probe:
        assert probe.result() == Failure("no answer in 0.2 s")


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_node_meets_both_neighbours_once(count):
    rounds = list(network.neighbour_rounds([HOSTS[:count]]))
    for pairs in rounds:
        assert len({member for pair in pairs for member in pair}) == 2 * len(pairs)
    met = sorted((a.rank, b.rank) for pairs in rounds for a, b in pairs)
    assert met == sorted({(0, count - 1), *((rank, rank + 1) for rank in range(count - 1))})


def test_a_slow_node_is_named_and_its_neighbours_are_not():
    pairs = [pair for pairs in network.neighbour_rounds([HOSTS]) for pair in pairs]
    rates = {pair: 1e9 if HOSTS[3] in pair else 40e9 for pair in pairs}
    rates[HOSTS[0], HOSTS[1]] = Failure("refused")
    report = Report()
    network.judge_links(rates, report, network.NCCL, "between nodes")
    assert [(each.place, each.text) for each in report.findings] == [
        ("n3 (rank 3)", "NCCL is slow between nodes: 1 GB/s, against 40 GB/s"),
        ("n0 (rank 0) to n1 (rank 1)", "NCCL fails between nodes: refused"),
    ]


def test_cards_are_compared_with_their_like():
    card = nodes.Gpu("H100", 8, 79 * GIB, 80 * GIB, 700)
    changes = [{}, {"tflops": 300}, {"free_bytes": 20 * GIB}, {"on_node": 7}]
    changes.append({"name": "A100", "tflops": 280})
    report = Report()
    gpus = {host: card._replace(**change) for host, change in zip(HOSTS, changes, strict=True)}
    nodes.judge_gpus(gpus, report)
    found = [(each.place, each.is_problem) for each in report.findings]
    assert found == [("n1 (GPU 0)", True), ("n2 (GPU 0)", False), ("n3", False)]
    assert "Problem, n1 (GPU 0): it is slow: 300 TFLOPS" in report.as_text()
