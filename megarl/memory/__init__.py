"""Arithmetic on memory. Nothing here touches a device."""
