"""Multi-view stereo by patch matching: for the initial point cloud, the multi-view loss and depth map refinement."""
