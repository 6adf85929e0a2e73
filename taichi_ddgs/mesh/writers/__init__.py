"""One module for each mesh format. `mesh.save` puts the mesh in the frame that the format expects."""
