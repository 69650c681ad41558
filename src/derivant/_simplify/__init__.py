"""Simplified functions, derivatives of any order, and their formulas."""
