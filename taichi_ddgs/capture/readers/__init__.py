"""One reader for each pose format. Each returns a `PoseSet` and decodes no pixels."""
