"""Engines that generate, and the scheduler that drives them."""
