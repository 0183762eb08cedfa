"""verl's commands: those of its PPO trainers, and of its SFT trainer."""

from megarl.config.dialects.ledger import Gpus, Ledger
from megarl.config.dialects.verl import ppo, sft
from megarl.config.dialects.verl.names import MODEL

__all__ = ["MODEL", "translate"]


def translate(keys: Ledger, ranks: int | None) -> Gpus:
    """Fills the ledger with settings and verdicts. Returns the GPUs that the command asks for."""
    if sft.is_sft(keys):
        return sft.translate(keys, ranks)
    return ppo.translate(keys, ranks)
