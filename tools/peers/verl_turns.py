"""The agent loop through which verl plays the workload "turns-1.5B".

It makes the calls of verl's own `ToolAgentLoop`, with the environment in the place of the tool
parser and the tool: random weights would never write a call.
"""

from typing import Any
from uuid import uuid4

from tail_workload import Turns
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from verl.utils.profiler import simple_timer


class TurnsLoop(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        environment = Turns()
        await environment.reset(row)
        messages = list(row["raw_prompt"])
        ids = await self.ct_build_initial_tokens(messages)
        prompt_length = len(ids)
        limit = self.rollout_config.response_length
        request_id = uuid4().hex  # one for all turns, which keeps them with their prefix cache
        mask: list[int] = []
        metrics: dict[str, float] = {}
        versions: dict[str, Any] = {}
        while True:
            with simple_timer("generate_sequences", metrics):
                turn = await self.server_manager.generate(
                    request_id=request_id,
                    prompt_ids=ids,
                    sampling_params=sampling_params | {"max_tokens": limit - len(mask)},
                )
            # An episode has the oldest weights of its first turn, and the newest of its last.
            versions = versions or dict(turn.extra_fields)
            versions["max_global_steps"] = turn.extra_fields.get("max_global_steps")
            merged, mask, _ = await self.ct_merge_assistant_token(ids, turn.token_ids, mask)
            ids = merged.token_ids
            text = self.tokenizer.decode(turn.token_ids)
            messages.append({"role": "assistant", "content": text})

            with simple_timer("tool_calls", metrics):
                observation, reward, done = await environment.step(text)
            if done:
                break
            longer = [*messages, {"role": "user", "content": observation}]
            merged, longer_mask, _ = await self.ct_merge_context_msg(messages, longer, ids, mask)
            if len(longer_mask) >= limit:
                break
            messages = longer
            ids = merged.token_ids
            mask = longer_mask
        return AgentLoopOutput(
            prompt_ids=ids[:prompt_length],
            response_ids=ids[prompt_length:],
            response_mask=mask,
            reward_score=reward,
            num_turns=len(messages),
            metrics=metrics,
            extra_fields=versions,
        )
