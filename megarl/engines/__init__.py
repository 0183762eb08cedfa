"""The engines that generate responses: vLLM, and an embedded one that also runs on a CPU."""
