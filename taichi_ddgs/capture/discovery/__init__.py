"""Finding the files of a capture: photographs, videos, masks and zip archives."""
