"""Back ends, device buffers and kernel launches. Only this package uses Taichi's internals."""
