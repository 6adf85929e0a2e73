"""What changes the set of Gaussians: densification, pruning and the switch to 2D."""
