"""Image and surface quality metrics. This package does not import Taichi."""
