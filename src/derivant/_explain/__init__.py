"""Pictures of a gradient computation, and what it keeps in memory."""
