"""What is fitted besides the Gaussians."""
