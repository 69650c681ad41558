"""Checking against a reference that the user trusts."""
