"""STL and 3MF, which slicers read. Neither gets colours."""

import io
import json
import zipfile
from pathlib import Path
from xml.sax.saxutils import escape

import numpy as np
import trimesh

from taichi_ddgs.mesh.clean import find_boundary_vertices
from taichi_ddgs.mesh.writers.model import Model

_XML_DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
_PACKAGE_SCHEMAS, _3MF_SCHEMAS = "http://schemas.openxmlformats.org/package/2006", "http://schemas.microsoft.com"
_PACKAGE_PARTS = {
    "[Content_Types].xml": f'<Types xmlns="{_PACKAGE_SCHEMAS}/content-types">'
    '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    '<Default Extension="model" ContentType="application/vnd.ms-package.3dmanufacturing-3dmodel+xml"/></Types>',
    "_rels/.rels": f'<Relationships xmlns="{_PACKAGE_SCHEMAS}/relationships"><Relationship Id="rel0" '
    f'Target="/3D/3dmodel.model" Type="{_3MF_SCHEMAS}/3dmanufacturing/2013/01/3dmodel"/></Relationships>',
}


def write_stl(model: Model, path: Path) -> None:
    data = trimesh.Trimesh(model.vertices, model.mesh.faces, process=False).export(file_type="stl")
    header = "offset {:.16g} {:.16g} {:.16g}".format(*model.notes.get("offset", (0, 0, 0))).encode().ljust(80)
    path.write_bytes(header + data[80:])


def write_3mf(model: Model, path: Path) -> None:
    """trimesh's exporter declares every mesh a solid, and needs two more dependencies."""
    # A solid must share its vertices across texture seams.
    vertices, indices = np.unique(model.vertices.astype(np.float32), axis=0, return_inverse=True)
    faces = indices.ravel()[model.mesh.faces]
    faces = faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)]
    object_type = "surface" if find_boundary_vertices(faces, len(vertices)).any() else "model"
    translation = " ".join(f"{value:.9g}" for value in 0.0 - vertices.min(axis=0))  # into the positive octant
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in _PACKAGE_PARTS.items():
            archive.writestr(name, _XML_DECLARATION + text)
        with io.TextIOWrapper(archive.open("3D/3dmodel.model", "w"), encoding="utf-8") as file:
            file.write(
                f'{_XML_DECLARATION}<model unit="millimeter" xmlns="{_3MF_SCHEMAS}/3dmanufacturing/core/2015/02">'
            )
            if model.notes:
                file.write(f'<metadata name="Description">{escape(json.dumps(model.notes))}</metadata>')
            file.write(f'<resources><object id="1" type="{object_type}"><mesh><vertices>\n')
            np.savetxt(file, vertices, '<vertex x="%.9g" y="%.9g" z="%.9g"/>')
            file.write("</vertices><triangles>\n")
            np.savetxt(file, faces, '<triangle v1="%d" v2="%d" v3="%d"/>')
            file.write("</triangles></mesh></object></resources>")
            file.write(f'<build><item objectid="1" transform="1 0 0 0 1 0 0 0 1 {translation}"/></build></model>\n')
