"""vLLM by itself, without log-probs or text, on each step's requests of the workload.

python tools/peers/vllm_alone.py WORKLOAD_DIR STEPS OUT.jsonl
"""

import json
import os
import sys
import time
from pathlib import Path

from megarl.cluster.local import LOOPBACK
from megarl.config.load import load_config
from megarl.preparation import prepare


def main(workload: str, steps: str, out: str) -> None:
    job = prepare(load_config(f"{workload}/recipe.yaml"), ranks=1)
    settings = job.config.rollout
    quiet = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
    os.environ.update(LOOPBACK | quiet)
    from vllm import LLM, SamplingParams

    llm = LLM(
        job.config.model.path,
        max_model_len=job.config.max_sequence_tokens,
        max_num_seqs=256,
        kv_cache_memory_bytes=8 * 2**30,  # twice what these requests ever hold
        gpu_memory_utilization=0.01,
    )
    sampling = SamplingParams(
        temperature=settings.temperature, max_tokens=settings.max_response_tokens, detokenize=False
    )
    lines = []
    for step in range(int(steps)):
        first = step * settings.prompts_per_step
        requests = []
        for index in range(first, first + settings.prompts_per_step):
            request = {"prompt_token_ids": job.train[index].ids.tolist()}
            requests += [request] * settings.samples_per_prompt
        began = time.perf_counter()
        results = llm.generate(requests, sampling, use_tqdm=False)
        seconds = time.perf_counter() - began
        tokens = sum(len(result.outputs[0].token_ids) for result in results)
        lines.append(
            json.dumps({"timing_s/gen": seconds, "response_length/mean": tokens / len(results)})
        )
        Path(out).write_text("\n".join(lines))
        llm.reset_prefix_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
