"""The routes. Each writes the Jacobian as a sum of tensor networks, in its own way."""
