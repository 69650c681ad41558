"""Every operation through every feature. `make sweep` runs it all, and the suite a sample."""
