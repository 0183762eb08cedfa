from megarl.cli.arguments import Nproc
from megarl.cli.verl import Keys, Quiet, train_dialect


def areal(keys: Keys, nproc: Nproc = None, quiet: Quiet = False) -> None:
    """Train from AReaL's keys: this replaces `python training/main_async_ppo.py`."""
    train_dialect("areal", keys, nproc, quiet)
