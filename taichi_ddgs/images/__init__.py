"""Photographs prepared for kernels: image pyramids on the device, source view selection and sky segmentation."""
