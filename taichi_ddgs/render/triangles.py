"""Rasterises a triangle mesh into the channel layout of the splat rasteriser."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from taichi_ddgs.camera import Camera
from taichi_ddgs.device.buffers import DeviceArray, upload_array
from taichi_ddgs.device.language import Array, Static, Vector, ti
from taichi_ddgs.device.launch import kernel
from taichi_ddgs.errors import DdgsError
from taichi_ddgs.formats.mesh_frame import read_capture_from_model
from taichi_ddgs.geometry.oriented_box import OrientedBox
from taichi_ddgs.render.layout import ALPHA, DEPTH, MEDIAN_DEPTH, NORMAL, RGB

_UNTEXTURED_COLOUR = (0.86, 0.84, 0.8)
_BARYCENTRIC_TOLERANCE = 1e-5
"""As a fraction of a triangle's size. Higher closes rounding cracks between triangles, and dilates silhouettes."""
_CLEAR_VALUE = 3e38
_FIRST_FACE_BITS = 1 << 23
"""Added to a face's index, so that its bits are a normal float. See `allocate_counters` for why atomic operations
are on floats.
"""
_PoseMatrix: Any = ti.types.matrix(3, 4, ti.f32)


class TriangleRasteriser:
    """A mesh on the device. `draw` writes the top left region of `image`, in the channels up to `MEDIAN_DEPTH`."""

    def __init__(
        self, vertices: np.ndarray, faces: np.ndarray, colours: np.ndarray, texture: np.ndarray | None = None
    ) -> None:
        """`colours` are (n, 3) uint8, one for each vertex.

        With an RGBA uint8 `texture` they are instead (n, 2) coordinates from 0 to 1, from its bottom left corner.
        """
        attributes = colours / 255 if texture is None else np.pad(colours, ((0, 0), (0, 1)))
        self._texture = None if texture is None else upload_array(np.ascontiguousarray(texture).view(np.int32)[..., 0])
        self._origin = np.median(vertices[:: len(vertices) // 1000 + 1], axis=0)
        self._vertices = upload_array(np.c_[vertices - self._origin, attributes])
        self._faces = upload_array(faces)
        self._camera_vertices = DeviceArray(ti.f32, (len(vertices), 3))
        self.face_count = len(faces)
        self.image: Any = DeviceArray(ti.f32, (1, 1, 1))
        self.frame_shape = 0, 0, 0
        self._depth_buffer: Any = None
        """(height, width, 2): each pixel's minimum depth, and the encoded index of the face at that depth."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a mesh with vertex colours or a texture, in the capture's frame."""
        import trimesh

        try:
            mesh = trimesh.load_mesh(path, process=False)
            vertices, faces = np.asarray(mesh.vertices), np.asarray(mesh.faces)
            if not len(faces) or faces.min() < 0 or faces.max() >= len(vertices) or not np.isfinite(vertices).all():
                raise ValueError("it has no faces, a vertex index out of range or a non-finite vertex")
            vertices = read_capture_from_model(path).transform_points(vertices)
            if mesh.visual.kind == "texture" and mesh.visual.uv is not None:
                texture = np.asarray(mesh.visual.material.baseColorTexture.convert("RGBA"))
                return cls(vertices, faces, np.asarray(mesh.visual.uv), texture)
            return cls(vertices, faces, np.asarray(mesh.visual.vertex_colors)[:, :3])
        except (OSError, ValueError, LookupError, AttributeError) as error:
            raise DdgsError(f"cannot read {path}: {error}") from error

    def draw(self, camera: Camera, near: float, use_vertex_colours: bool, crop_box: OrientedBox | None = None) -> None:
        """A texture counts as vertex colours. `crop_box` cuts through triangles."""
        self.frame_shape = MEDIAN_DEPTH + 1, camera.height, camera.width
        shape = tuple(map(max, self.image.shape, self.frame_shape))
        if shape != self.image.shape:
            self.image, self._depth_buffer = DeviceArray(ti.f32, shape), DeviceArray(ti.f32, (*shape[1:], 2))
        camera_from_mesh = ti.Matrix(camera.recentred(self._origin).camera_from_world[:3].tolist())
        intrinsics = ti.Vector([float(value) for value in (camera.fx, camera.fy, camera.cx, camera.cy)])
        size = ti.Vector([camera.width, camera.height])
        _transform_and_clear(self._vertices, self._camera_vertices, self._depth_buffer, camera_from_mesh, size)
        box = (crop_box or OrientedBox()).to_frame(camera.rotation, camera.position)
        box_arguments = ti.Matrix(box.axes.tolist()), *map(ti.Vector, box.bounds.tolist())
        # Without 64-bit atomics, one pass finds the minimum depth and a second, with the same arithmetic, its face.
        for is_face_pass in (0, 1):
            _rasterise_faces(
                self._camera_vertices,
                self._faces,
                self._depth_buffer,
                intrinsics,
                size,
                near,
                is_face_pass,
                *box_arguments,
            )
        _interpolate_attributes(
            self._vertices,
            self._camera_vertices,
            self._faces,
            self._depth_buffer,
            self.image,
            intrinsics,
            size,
            int(use_vertex_colours),
        )
        if use_vertex_colours and self._texture is not None:
            _sample_texture(self._texture, self.image, size)


@kernel
def _transform_and_clear(
    vertices: Array, camera_vertices: Array, depth_buffer: Array, camera_from_mesh: _PoseMatrix, size: ti.math.ivec2
):
    for i in range(vertices.shape[0]):
        camera_vertices[i, 0], camera_vertices[i, 1], camera_vertices[i, 2] = camera_from_mesh @ ti.Vector(
            [vertices[i, 0], vertices[i, 1], vertices[i, 2], 1.0]
        )
    for y, x in ti.ndrange(size.y, size.x):
        depth_buffer[y, x, 0], depth_buffer[y, x, 1] = _CLEAR_VALUE, _CLEAR_VALUE


@ti.func
def _load_corners(camera_vertices: Static, faces: Static, face: int) -> Any:
    return ti.Matrix(
        [[camera_vertices[faces[face, k], axis] for axis in ti.static(range(3))] for k in ti.static(range(3))]
    )


@ti.func
def _intersect_ray(corners: Vector, intrinsics: Vector, x: int, y: int) -> Any:
    """The barycentric weights and the depth at which a pixel's ray intersects a triangle's plane."""
    ray = ti.Vector([(x + 0.5 - intrinsics[2]) / intrinsics[0], (y + 0.5 - intrinsics[3]) / intrinsics[1], 1.0])
    # Shearing the ray onto the z axis gives both triangles on an edge identical operands: the test is watertight.
    sheared_x, sheared_y = corners[:, 0] - ray.x * corners[:, 2], corners[:, 1] - ray.y * corners[:, 2]
    areas = sheared_x.cross(sheared_y)
    weights = ti.select(areas.sum() != 0, areas / areas.sum(), -1.0)
    return weights, weights.dot(corners[:, 2])


@kernel
def _rasterise_faces(
    camera_vertices: Array,
    faces: Array,
    depth_buffer: Array,
    intrinsics: ti.math.vec4,
    size: ti.math.ivec2,
    near: float,
    is_face_pass: int,
    box_axes: ti.math.mat3,
    box_min: ti.math.vec3,
    box_max: ti.math.vec3,
):
    for face in range(faces.shape[0]):
        corners = _load_corners(camera_vertices, faces, face)
        if corners[:, 2].max() <= near:
            continue
        pixel_min, pixel_max = ti.Vector([1e30, 1e30]), ti.Vector([-1e30, -1e30])
        for k, other_index in ti.static(((0, 1), (1, 2), (2, 0), (0, 2), (1, 0), (2, 1))):
            point, other_point = corners[k, :], corners[other_index, :]
            if point.z <= near and other_point.z > near:
                point = ti.math.mix(point, other_point, (near - point.z) / (other_point.z - point.z))
            if ti.max(point.z, other_point.z) > near:
                pixel = point.xy / ti.max(point.z, near) * intrinsics.xy + intrinsics.zw - 0.5
                pixel_min, pixel_max = ti.min(pixel_min, pixel), ti.max(pixel_max, pixel)
        start = ti.ceil(ti.math.clamp(pixel_min - 0.01, 0.0, size), ti.i32)
        end = ti.floor(ti.math.clamp(pixel_max + 1.01, 0.0, size), ti.i32)
        for y in range(start.y, end.y):
            for x in range(start.x, end.x):
                weights, depth = _intersect_ray(corners, intrinsics, x, y)
                if weights.min() >= -_BARYCENTRIC_TOLERANCE and depth > near:
                    box_point = box_axes @ (corners.transpose() @ weights)
                    is_inside = (box_point >= box_min).all() and (box_point <= box_max).all()
                    if is_inside and is_face_pass == 0:
                        ti.atomic_min(depth_buffer[y, x, 0], depth)
                    elif is_inside and depth == depth_buffer[y, x, 0]:
                        ti.atomic_min(depth_buffer[y, x, 1], ti.bit_cast(_FIRST_FACE_BITS + face, ti.f32))


@kernel
def _interpolate_attributes(
    vertices: Array,
    camera_vertices: Array,
    faces: Array,
    depth_buffer: Array,
    image: Array,
    intrinsics: ti.math.vec4,
    size: ti.math.ivec2,
    use_vertex_colours: int,
):
    for y, x in ti.ndrange(size.y, size.x):
        face = ti.bit_cast(depth_buffer[y, x, 1], ti.i32) - _FIRST_FACE_BITS
        is_covered = depth_buffer[y, x, 1] < _CLEAR_VALUE
        colour, normal, depth = ti.Vector([0.0, 0.0, 0.0]), ti.Vector([0.0, 0.0, 0.0]), 0.0
        if is_covered:
            corners = _load_corners(camera_vertices, faces, face)
            weights, depth = _intersect_ray(corners, intrinsics, x, y)
            normal = ((corners[1, :] - corners[0, :]) / depth).cross((corners[2, :] - corners[0, :]) / depth)
            normal = normal.normalized(1e-30) * ti.select(normal.dot(corners[0, :]) > 0, -1, 1)
            for k, c in ti.static(ti.ndrange(3, 3)):
                colour[c] += weights[k] * ti.select(
                    use_vertex_colours, vertices[faces[face, k], 3 + c], _UNTEXTURED_COLOUR[c]
                )
        for c in ti.static(range(3)):
            image[RGB + c, y, x], image[NORMAL + c, y, x] = colour[c], normal[c]
        image[ALPHA, y, x] = ti.select(is_covered, 1.0, 0.0)
        image[DEPTH, y, x], image[MEDIAN_DEPTH, y, x] = depth, depth


@kernel
def _sample_texture(texture: Array, image: Array, size: ti.math.ivec2):
    """Replaces the texture coordinates in the first two colour channels with a bilinear sample of packed RGBA."""
    for y, x in ti.ndrange(size.y, size.x):
        last_texel = ti.Vector([texture.shape[1], texture.shape[0]]) - 1
        position = ti.Vector([image[RGB, y, x], 1 - image[RGB + 1, y, x]]) * (last_texel + 1) - 0.5
        position = ti.math.clamp(position, 0.0, last_texel)
        first_texel, colour = ti.floor(position, ti.i32), ti.Vector([0.0, 0.0, 0.0])
        for dx, dy in ti.static(ti.ndrange(2, 2)):
            texel = first_texel + ti.Vector([dx, dy])
            weights = 1 - ti.abs(position - texel)
            packed = texture[ti.min(texel.y, last_texel.y), ti.min(texel.x, last_texel.x)]
            colour += weights.x * weights.y * ((packed >> ti.Vector([0, 8, 16])) & 255)
        for c in ti.static(range(3)):
            image[RGB + c, y, x] = image[ALPHA, y, x] * colour[c] / 255
