"""Loose helpers. They import nothing else of ours."""
