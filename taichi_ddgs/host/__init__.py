"""Threads, progress, signals and safe file writes. Nothing here uses Taichi."""
