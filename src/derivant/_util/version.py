"""The version, for records that name what made them."""

__version__ = "0.1.0"
