"""Devices, ranks and process groups."""
