"""The interactive viewer, and the export of images and videos from a scene."""
