"""Jacobian operators: their members, their planner and their routes."""
