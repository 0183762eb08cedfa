"""The network of a world of one rank, which is what a replica on one GPU is."""

import os
from datetime import timedelta
from unittest.mock import Mock

import pytest

from megarl.cluster import world


@pytest.mark.parametrize(
    ("node", "interface"),
    [({}, "lo"), ({"VLLM_HOST_IP": "127.0.0.2"}, "lo"), ({"VLLM_HOST_IP": "192.0.2.7"}, None)],
)
def test_nccl_keeps_to_loopback_only_where_the_node_does(node, interface, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(node))
    monkeypatch.setattr(world, "dist", Mock())  # so nothing connects
    world._start_alone("nccl", timedelta(1))
    assert os.environ.get("NCCL_SOCKET_IFNAME") == interface
