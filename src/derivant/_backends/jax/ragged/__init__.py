"""Running a jaxpr on padded arrays."""
