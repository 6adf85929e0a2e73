"""Decoding photographs, masks and video to undistorted sRGB pixels."""
