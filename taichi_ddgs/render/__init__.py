"""The differentiable rasteriser. `renderer.Renderer` is its NumPy API; `rasteriser.Rasteriser` launches its kernels."""
