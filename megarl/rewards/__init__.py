"""Scores for responses."""
