"""The actor and the reference: forward passes and updates."""
