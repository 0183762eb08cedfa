"""`megarl areal`: trains from the keys of an AReaL command."""

from megarl.cli.arguments import Nproc, Ray
from megarl.cli.verl import Keys, Quiet, train_dialect


def areal(keys: Keys, nproc: Nproc = None, ray: Ray = None, quiet: Quiet = False) -> None:
    """Train from AReaL's keys: this replaces `python training/main_async_ppo.py`."""
    train_dialect("areal", keys, nproc, ray, quiet)
