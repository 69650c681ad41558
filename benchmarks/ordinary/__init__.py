"""Ordinary models, called directly, beside the plain ways of doing the same job."""
