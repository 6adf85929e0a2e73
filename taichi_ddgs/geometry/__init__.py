"""Geometry on the host that several stages share."""
