"""Decimates and unwraps a mesh, and bakes a texture from the photographs in one pass over the depth maps."""

from collections.abc import Iterator, Sequence

import numpy as np
import trimesh
from scipy.spatial import KDTree

from taichi_ddgs.device import runtime
from taichi_ddgs.device.buffers import allocate_zeros
from taichi_ddgs.device.language import Array, Static, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.host.progress import Progress, ignore_progress
from taichi_ddgs.mesh import sampling
from taichi_ddgs.mesh.clean import compute_vertex_normals
from taichi_ddgs.mesh.decimate import decimate
from taichi_ddgs.mesh.extract import Surface
from taichi_ddgs.mesh.limits import DEFAULT_FACES, DEFAULT_TEXTURE_SIZE, check_options
from taichi_ddgs.mesh.normal_map import compute_tangents, encode_source_normals
from taichi_ddgs.mesh.sampling import DepthMap, Intrinsics, Pose, Vec2, Vec3
from taichi_ddgs.mesh.texels import CoveredTexels
from taichi_ddgs.mesh.unwrap import UnwrappedMesh, unwrap_mesh

TEXELS_PER_PAGE = 1 << 20
"""Keeps each device array within the 128 MB that every Vulkan device can address."""
FEATHER_FRACTION = 0.05
"""Of a photograph's size, over which its weight falls towards the border. Wider hides exposure seams, but blurs."""
DEPTH_EDGE_RADIUS = 2
"""In pixels, within which a discontinuity lowers the weight. Wider stops more colour bleeding, but uses fewer views."""

POSITION, NORMAL, TOLERANCE, VERTEX_COLOUR, WEIGHT, COLOUR_SUM, CHANNEL_COUNT = 0, 3, 6, 7, 10, 11, 14
"""The channels of a texel. TOLERANCE bounds the decimation error of POSITION, for the visibility test."""


def texture(
    mesh: trimesh.Trimesh,
    maps: Sequence[DepthMap],
    *,
    faces: int = DEFAULT_FACES,
    size: int = DEFAULT_TEXTURE_SIZE,
    normal_map: bool = False,
    progress: Progress = ignore_progress,
) -> trimesh.Trimesh:
    """`mesh` decimated to about `faces` faces, in the same frame, with a `size` × `size` texture.

    Each texel blends the photographs in which it is visible, weighted towards those that resolve it best. A texel that
    is visible in none takes the vertex colour of `mesh`. A `normal_map` keeps the shading of the detail that
    decimation removes.
    """
    check_options(faces=min(faces, max(len(mesh.faces), DEFAULT_FACES)), texture_size=size)
    progress("Decimating", 0, 1)
    levels = decimate(mesh, faces)
    progress("Decimating", 1, 1)
    progress("Unwrapping", 0, 1)
    unwrapped = unwrap_mesh(levels, size)
    progress("Unwrapping", 1, 1)
    runtime.start()
    tree = KDTree(mesh.vertices, balanced_tree=False, compact_nodes=False)
    coverage = CoveredTexels((unwrapped.uv * (1, -1) + (0, 1))[unwrapped.faces] * size, size)
    colours = _bake_colours(mesh, tree, unwrapped, coverage, maps, progress)
    normals = _bake_normals(mesh, tree, unwrapped, coverage, progress) if normal_map else None
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=coverage.build_image(colours),
        normalTexture=None if normals is None else coverage.build_image(normals),
        metallicFactor=0.0,
        roughnessFactor=1.0,
        doubleSided=True,
    )
    visual = trimesh.visual.TextureVisuals(unwrapped.uv, material)
    return trimesh.Trimesh(
        unwrapped.vertices, unwrapped.faces, vertex_normals=unwrapped.normals, visual=visual, process=False
    )


def _bake_colours(
    source: trimesh.Trimesh,
    tree: KDTree,
    mesh: UnwrappedMesh,
    coverage: CoveredTexels,
    maps: Sequence[DepthMap],
    progress: Progress,
) -> np.ndarray:
    origin, scale = np.median(mesh.vertices, axis=0), float(mesh.source_edge_lengths.min())
    decimation_errors = tree.query(mesh.vertices[mesh.faces].mean(axis=1))[0]
    vertex_colours = Surface.from_trimesh(source).colours[tree.query(mesh.vertices)[1]]
    attributes = np.c_[(mesh.vertices - origin) / scale, mesh.normals, mesh.source_edge_lengths / scale, vertex_colours]
    corner_attributes = attributes.astype(np.float32)[mesh.faces]
    corner_attributes[..., TOLERANCE] += decimation_errors[:, None] / scale

    pages = list(_interpolate_pages(coverage, corner_attributes, CHANNEL_COUNT))
    for index in range(len(maps)):
        device_map = sampling.upload_depth_map(maps[index], origin, scale)
        for texels in pages:
            _accumulate_view(texels, *device_map)
        progress("Texturing", index + 1, len(maps))

    parts = []
    for texels in pages:
        channels = texels.to_numpy()
        weights, colours = channels[:, WEIGHT, None], channels[:, VERTEX_COLOUR:WEIGHT].copy()
        np.divide(channels[:, COLOUR_SUM:], weights, out=colours, where=weights > 0)
        parts.append(colours.round().clip(0, 255).astype(np.uint8))
    return np.concatenate(parts)


def _bake_normals(
    source: trimesh.Trimesh, tree: KDTree, mesh: UnwrappedMesh, coverage: CoveredTexels, progress: Progress
) -> np.ndarray:
    origin, parts = np.median(mesh.vertices, axis=0), []
    source_normals = compute_vertex_normals(np.asarray(source.vertices), np.asarray(source.faces))
    tangents = compute_tangents(mesh.vertices, mesh.faces, mesh.normals, mesh.uv)
    attributes = np.c_[mesh.vertices - origin, mesh.normals, tangents].astype(np.float32)
    for texels in _interpolate_pages(coverage, attributes[mesh.faces], attributes.shape[1]):
        positions, normals, tangents = np.split(texels.to_numpy(), [3, 6], axis=1)
        parts.append(encode_source_normals(tree, source_normals, positions + origin, normals, tangents))
        progress("Baking normals", sum(map(len, parts)), len(coverage.indices))
    return np.concatenate(parts)


def _interpolate_pages(coverage: CoveredTexels, corner_attributes: np.ndarray, channel_count: int) -> Iterator[Array]:
    for start in range(0, len(coverage.indices), TEXELS_PER_PAGE):
        page = slice(start, start + TEXELS_PER_PAGE)
        texels = allocate_zeros(ti.f32, (len(coverage.indices[page]), channel_count))
        coverage.interpolate_attributes(page, corner_attributes, texels)
        yield texels


@kernel
def _accumulate_view(texels: Array, pixels: Array, intrinsics: Intrinsics, pose: Pose):
    for texel in range(texels.shape[0]):
        position = Vec3([texels[texel, POSITION + axis] for axis in ti.static(range(3))])
        normal = Vec3([texels[texel, NORMAL + axis] for axis in ti.static(range(3))])
        point = pose[:, :3] @ position + pose[:, 3]
        camera_height = -(pose[:, :3] @ normal).dot(point)  # above the texel's tangent plane
        xy = sampling.project_point(pixels, intrinsics, point)
        if camera_height > 0 and xy[0] >= 0:
            depth, slant = sampling.sample_depth_and_slant(pixels, intrinsics, xy)
            footprint = point[2] / intrinsics[0]
            depth_error = abs(depth - point[2]) * ti.max(slant, 0.5) / (texels[texel, TOLERANCE] + 3 * footprint)
            if slant > 0 and depth_error < 1:
                bilinear_weights = sampling.compute_bilinear_weights(xy)
                confidence = sampling.gather_channel(pixels, xy, sampling.CONFIDENCE).dot(bilinear_weights)
                pixels_per_area = camera_height / point.norm() / footprint**2
                edge_weight = _compute_edge_weight(pixels, xy, depth, footprint)
                weight = confidence * (1 - depth_error**2) * pixels_per_area**3 * edge_weight
                colour = weight * sampling.sample_colour(pixels, xy)
                texels[texel, WEIGHT] = texels[texel, WEIGHT] + weight  # += would be atomic
                for c in ti.static(range(3)):
                    texels[texel, COLOUR_SUM + c] = texels[texel, COLOUR_SUM + c] + colour[c]


@ti.func
def _compute_edge_weight(pixels: Static, xy: Vec2, depth: float, footprint: float) -> float:
    """1 in the interior, and less near the image border or a depth discontinuity."""
    max_xy = Vec2(pixels.shape[1], pixels.shape[0]) - 1
    weight = ti.min((ti.min(xy, max_xy - xy) / max_xy).min() / FEATHER_FRACTION + 0.01, 1)
    for corner in range(4):
        x, y = ti.round(ti.math.clamp(xy + DEPTH_EDGE_RADIUS * (2 * Vec2(corner % 2, corner // 2) - 1), 0, max_xy), int)
        if abs(pixels[y, x, sampling.DEPTH] - depth) > DEPTH_EDGE_RADIUS * sampling.MAX_DEPTH_STEP * footprint:
            weight *= 0.1
    return weight
