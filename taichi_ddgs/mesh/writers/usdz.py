"""USDZ with a UsdPreviewSurface material, as Apple's AR Quick Look reads it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from pxr import Sdf, Usd, UsdGeom, UsdShade, Vt

from taichi_ddgs.formats.srgb import decode_srgb
from taichi_ddgs.mesh.writers.model import Model

_TYPES = Sdf.ValueTypeNames


def write_usdz(model: Model, path: Path) -> None:
    stage = Usd.Stage.CreateInMemory()
    UsdGeom.SetStageUpAxis(stage, UsdGeom.Tokens.y)
    UsdGeom.SetStageMetersPerUnit(stage, UsdGeom.LinearUnits.meters)
    stage.GetRootLayer().customLayerData = {f"ddgs_{name}": json.dumps(value) for name, value in model.notes.items()}
    root = UsdGeom.Xform.Define(stage, "/Model")
    Usd.ModelAPI(root).SetKind("component")
    stage.SetDefaultPrim(root.GetPrim())
    mesh, images = _define_mesh(stage, model), {}
    if model.is_textured:
        uv = Vt.Vec2fArray.FromNumpy(np.asarray(model.mesh.visual.uv, np.float32))
        UsdGeom.PrimvarsAPI(mesh).CreatePrimvar("st", _TYPES.TexCoord2fArray, UsdGeom.Tokens.vertex).Set(uv)
        suffix = "jpg" if model.image_format == "jpeg" else "png"
        images = {f"{name}.{suffix}": data for name, data in model.encode_images().items()}
        UsdShade.MaterialBindingAPI.Apply(mesh.GetPrim()).Bind(_define_material(stage, list(images)))
    else:
        mesh.CreateDisplayColorPrimvar(UsdGeom.Tokens.vertex).Set(_to_vectors(decode_srgb(model.colours / 255)))
    with tempfile.TemporaryDirectory(prefix="ddgs-") as directory_name:
        directory = Path(directory_name)
        stage.GetRootLayer().Export(str(directory / "model.usdc"))
        for name, data in images.items():
            (directory / name).write_bytes(data)
        # Written here and copied, so that an unwritable `path` raises OSError, as it does for the other formats.
        with Sdf.ZipFileWriter.CreateNew(str(directory / "model.usdz")) as archive:
            for name in ("model.usdc", *images):
                archive.AddFile(str(directory / name), name)
        path.write_bytes((directory / "model.usdz").read_bytes())


def _to_vectors(values: np.ndarray) -> Any:
    return Vt.Vec3fArray.FromNumpy(np.ascontiguousarray(values, np.float32))


def _define_mesh(stage: Any, model: Model) -> Any:
    mesh, faces = UsdGeom.Mesh.Define(stage, "/Model/Mesh"), np.asarray(model.mesh.faces, np.int32)
    mesh.CreatePointsAttr(_to_vectors(model.vertices))
    mesh.CreateExtentAttr(_to_vectors(np.array([model.vertices.min(axis=0), model.vertices.max(axis=0)])))
    mesh.CreateFaceVertexCountsAttr(Vt.IntArray.FromNumpy(np.full(len(faces), 3, np.int32)))
    mesh.CreateFaceVertexIndicesAttr(Vt.IntArray.FromNumpy(faces.ravel()))
    mesh.CreateNormalsAttr(_to_vectors(model.normals))
    mesh.SetNormalsInterpolation(UsdGeom.Tokens.vertex)
    mesh.CreateSubdivisionSchemeAttr(UsdGeom.Tokens.none)  # the default, Catmull-Clark, would open the chart seams
    mesh.CreateDoubleSidedAttr(True)
    return mesh


def _define_material(stage: Any, image_names: list[str]) -> Any:
    """`image_names` are the colour texture and, optionally, the normal map."""

    def define_shader(name: str, shader_id: str) -> Any:
        shader = UsdShade.Shader.Define(stage, f"/Model/Material/{name}")
        shader.CreateIdAttr(shader_id)
        return shader

    material = UsdShade.Material.Define(stage, "/Model/Material")
    surface = define_shader("Surface", "UsdPreviewSurface")
    surface.CreateInput("roughness", _TYPES.Float).Set(1.0)
    surface.CreateInput("metallic", _TYPES.Float).Set(0.0)
    material.CreateSurfaceOutput().ConnectToSource(surface.CreateOutput("surface", _TYPES.Token))
    reader = define_shader("Coordinates", "UsdPrimvarReader_float2")
    reader.CreateInput("varname", _TYPES.String).Set("st")
    inputs = [("diffuseColor", _TYPES.Color3f, "sRGB"), ("normal", _TYPES.Normal3f, "raw")]
    for image_name, (input_name, input_type, colour_space) in zip(image_names, inputs, strict=False):
        texture = define_shader(f"{input_name}Texture", "UsdUVTexture")
        texture.CreateInput("file", _TYPES.Asset).Set(f"./{image_name}")
        texture.CreateInput("sourceColorSpace", _TYPES.Token).Set(colour_space)
        texture.CreateInput("st", _TYPES.Float2).ConnectToSource(reader.CreateOutput("result", _TYPES.Float2))
        if input_name == "normal":
            texture.CreateInput("scale", _TYPES.Float4).Set((2, 2, 2, 1))
            texture.CreateInput("bias", _TYPES.Float4).Set((-1, -1, -1, 0))
        surface.CreateInput(input_name, input_type).ConnectToSource(texture.CreateOutput("rgb", _TYPES.Float3))
    return material
