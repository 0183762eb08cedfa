"""Ranks: their devices and process groups, their launchers, and the watch over them."""
