"""Consistency checks between poses, photographs and masks."""
