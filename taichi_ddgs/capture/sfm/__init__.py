"""Structure from motion, for captures that have no poses."""

UNPOSED_FILE = "unposed.json"
"""Beside an estimated model: the reason, by name, why each of the other photographs has no pose"""
