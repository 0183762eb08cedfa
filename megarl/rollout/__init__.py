"""Turns prompts into scored samples, by driving the engines and the reward workers."""
