"""Translates verl's keys for routers."""

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.names import ACTOR, ROLLOUT, WEIGHTS

_REPLAYS = {"disabled": "none", "R2": "trainer", "R3": "engine"}
_OVERRIDES = ACTOR + "megatron.override_transformer_config."


def translate_experts(keys: Ledger) -> None:
    owners = ("megatron.", "veomni.", "")
    mode_key = keys.spelling(*(f"{ACTOR}{owner}router_replay.mode" for owner in owners))
    keys.choose(mode_key, "algorithm.routing_replay", "disabled", _REPLAYS)
    keys.ignore(ROLLOUT + "enable_rollout_routing_replay", "the engine records routes for replay")
    if mode_key not in keys.given and keys.settings.get("parallel.ep", 1) > 1:
        keys.traps.append(
            "verl doesn't replay routes unless asked, and neither will this run. "
            "For megarl's default, add algorithm.routing_replay=engine."
        )
    size_key = ROLLOUT + "expert_parallel_size"
    if keys.get(size_key, 1) > 1:
        keys.put("rollout.expert_parallel", True, size_key, why="over a replica's rollout.tp GPUs")

    freeze_key = WEIGHTS + "override_config.moe_config.freeze_moe_router"
    if freeze_key in keys.given:
        keys.copy(freeze_key, "algorithm.freeze_router", False)
    if _OVERRIDES + "moe_z_loss_coeff" in keys.given:
        keys.copy(_OVERRIDES + "moe_z_loss_coeff", "algorithm.router_z_coef", 0.0)
    _balancing(keys)


def _balancing(keys: Ledger) -> None:
    kind_key = _OVERRIDES + "moe_router_load_balancing_type"
    coef_key = _OVERRIDES + "moe_aux_loss_coeff"
    coef = keys.get(coef_key, kind=float)
    if keys.get(kind_key, "none") != "none" and coef != 0:
        why = "megarl balances over the update, not the micro-batch. Set algorithm.balance_coef"
        keys.refuse(kind_key, why)
    elif coef:
        why = "verl turns this loss off unless moe_router_load_balancing_type is given"
        keys.put("algorithm.balance_coef", 0.0, coef_key, why=why)
        keys.traps.append(f"moe_aux_loss_coeff does nothing: {why}. See algorithm.balance_coef.")
    keys.ignore_all({f"{kind_key}|{coef_key}": "there is no balancing loss"})
