"""Algebra on terms: building, rewriting, factoring and differentiating them."""
