"""The stages from a capture to a mesh, the run directory that keeps their results, and batches of runs."""
