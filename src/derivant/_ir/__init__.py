"""How the library writes computations down: specs, operations, terms, recordings, executions."""
