"""Mapping over, and factoring, arrays of many shapes."""

from derivant._ragged.api import map, plan
from derivant._ragged.svd.api import svd

__all__ = ["map", "plan", "svd"]
