"""Single-file HTML pages: a scene to share, and the report of a run."""
