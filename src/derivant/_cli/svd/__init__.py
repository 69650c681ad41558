"""`derivant svd`: low-rank factors of a checkpoint, or of its difference from a base."""
