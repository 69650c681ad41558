"""Honest timing."""
