"""Captures: posed photographs in any supported format, read without Taichi."""

from taichi_ddgs.capture.decoding.loader import load_photos
from taichi_ddgs.capture.load import MASK_CHOICES, load_capture
from taichi_ddgs.capture.model import Capture, Photo, View

__all__ = ["MASK_CHOICES", "Capture", "Photo", "View", "load_capture", "load_photos"]
