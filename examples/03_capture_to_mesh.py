"""From photographs to scene.ply and mesh.ply. Takes a capture's path, or else generates a small capture."""

import sys
import tempfile
from pathlib import Path

import taichi_ddgs as ddgs
from taichi_ddgs.capture import demo

output_directory = Path(tempfile.mkdtemp(prefix="capture_to_mesh-", dir="."))
if len(sys.argv) > 1:
    capture_path, overrides = sys.argv[1], {}
else:
    capture_path, overrides = output_directory / "capture", {"steps": 200}
    demo.write_demo_capture(capture_path, views=12, width=128, height=96)

capture = ddgs.load_capture(capture_path)
print(*capture.summary, sep="\n")


def print_progress(trainer):
    status = trainer.status()
    print(f"Step {status.step}: {status.psnr:.1f} dB, {status.gaussians_2d} 2D and {status.gaussians_3d} 3D Gaussians")


scene = ddgs.train_scene(capture, callbacks=[print_progress], every=50, **overrides)
ddgs.save_scene(scene, output_directory / "scene.ply")

mesh = ddgs.extract_mesh(scene, capture)  # a trimesh.Trimesh
ddgs.save_mesh(mesh, output_directory / "mesh.ply")
print(f"{output_directory} holds the scene, and a mesh of {len(mesh.faces)} faces.")
