"""Translates verl's keys for its tool agent."""

from megarl.config.dialects.ledger import Ledger
from megarl.config.dialects.verl.names import ROLLOUT

MULTI_TURN = ROLLOUT + "multi_turn."
_FORMATS = {
    "hermes": "hermes",
    "qwen3_coder": "qwen3_coder",
    "llama3_json": "llama3_json",
    "glm": "glm",
    "gpt-oss": "harmony",
}


def translate_tools(keys: Ledger) -> None:
    """Without a file of tools, it leaves all these keys undecided."""
    file_keys = [MULTI_TURN + "tool_config_path", MULTI_TURN + "function_tool_path"]
    files = [keys.get(key, kind=str) for key in file_keys]
    if not any(files):
        return
    keys.put("rollout.tools", [file for file in files if file], *file_keys)
    keys.put("reward.episode_text", "whole_response")
    keys.choose(MULTI_TURN + "format", "rollout.tool_format", "hermes", _FORMATS)
    keys.copy(MULTI_TURN + "max_tool_response_length", "rollout.max_tool_reply_chars", 256)
    keys.require(MULTI_TURN + "tool_response_truncate_side", "middle", "cut but in the middle")
    _turn_limits(keys)

    default_loop_key = ROLLOUT + "agent.default_agent_loop"
    default_loop = keys.get(default_loop_key, "single_turn_agent")
    if default_loop not in ("tool_agent", "single_turn_agent"):
        keys.refuse(default_loop_key, "megarl runs no loop of verl's. Write a rollout.agent")
    keys.ignore(default_loop_key, "a row gets tools unless its agent_name is single_turn_agent")
    if default_loop == "single_turn_agent":
        keys.traps.append("A row without an agent_name gets no tools in verl. Here it gets them.")
    keys.traps.append("verl drops a turn's calls beyond max_parallel_calls. megarl runs them all.")
    keys.ignore_all(
        {
            MULTI_TURN + "enable": "the tools turn it on",
            MULTI_TURN + "max_parallel_calls": "megarl runs every call",
            MULTI_TURN + "(use_inference_chat_template|tokenization_sanity_check_mode"
            "|num_repeat_rollouts)": "verl's agent loop doesn't read it either",
        }
    )
    keys.require(MULTI_TURN + ".*", None, "such feature beside tools")


def _turn_limits(keys: Ledger) -> None:
    """One more turn of the model's follows the last round of replies."""
    limit_keys = [MULTI_TURN + "max_assistant_turns", MULTI_TURN + "max_user_turns"]
    turns, rounds = (keys.limit(key) for key in limit_keys)
    limits = [limit for limit in (turns, rounds + 1 if rounds else None) if limit]
    keys.put("rollout.max_turns", min(limits, default=None), *limit_keys)
