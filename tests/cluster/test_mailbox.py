"""Waiting for messages."""

import secrets
import signal
import threading
import time
from contextlib import closing

from megarl.cluster.mailbox import Mailbox, Network
from tests.support.processes import launch


def _hear_a_signal_past_the_deadline():
    network = Network(first_host="127.0.0.1", secret=secrets.token_bytes(32))
    with closing(Mailbox(network)) as mailbox:
        rescue = threading.Timer(20, mailbox.send, (mailbox.address, "the wait never ended"))
        rescue.start()
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.3))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        messages = mailbox.receive(0.2)
        rescue.cancel()
    assert messages == []


def test_a_wait_ends_though_a_signal_is_handled_past_its_deadline():
    done = launch(1, _hear_a_signal_past_the_deadline)
    assert done.returncode == 0, done.stderr
