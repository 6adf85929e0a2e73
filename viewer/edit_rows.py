"""Builds the controls of the panel's editing tabs."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from taichi_ddgs.pipeline.edits import Edits

from .editor import METRES_PER_UNIT, Editor
from .selection import SHAPES
from .widgets import ButtonGroup, Row, Slider, TextRow

_CROP_SINH_RANGE = 3.0
"""A crop slider spans ±sinh(this) half radii of the subject. Higher reaches further, with less precision nearby."""
_MIN_CROP_SIZE = 1e-3
"""In half radii of the subject. It keeps the box from becoming empty when a handle meets the other."""
_KEYPAD_ROWS = ("123456", "7890.\b")


def build_edit_rows(editor: Editor) -> list[Row]:
    build_rows = {"select": _build_select_rows, "crop": _build_crop_rows, "measure": _build_measure_rows}[editor.tab]
    history = editor.history
    if not history.is_saved:
        status = "Not saved yet" if history.run else "Not saved: Export writes a copy"
    elif editor.edits == Edits():
        status = "No edits"
    else:
        status = f"Saved in {history.run.edits_path.name}" if history.run else ""
    return [
        *build_rows(editor),
        TextRow("", ""),
        _make_actions("Edits", {"Undo": history.undo, "Redo": history.redo, "Export": editor.export_scene}),
        TextRow("", status),
    ]


def _make_actions(label: str, actions: Mapping[str, Callable[[], object]]) -> ButtonGroup:
    return ButtonGroup(label, tuple(actions), None, lambda index: list(actions.values())[index]())


def _build_select_rows(editor: Editor) -> list[Row]:
    def set_shape(index: int) -> None:
        editor.shape = SHAPES[index]

    def set_depth(index: int) -> None:
        editor.selects_occluded = index == 0

    deletion, selected_count = editor.edits.deletion, editor.state.device_scene.selected_count
    return [
        ButtonGroup("Shape", tuple(map(str.capitalize, SHAPES)), SHAPES.index(editor.shape), set_shape, "l"),
        ButtonGroup("Depth", ("Through", "Surface"), int(not editor.selects_occluded), set_depth),
        _make_actions(
            "Select",
            {"Floaters": editor.select_floaters, "Invert": editor.invert_selection, "None": editor.clear_selection},
        ),
        _make_actions(
            "",
            {
                "Delete": editor.delete_selection,
                "Restore all": lambda: editor.apply_edits(replace(editor.edits, deletion=None)),
            },
        ),
        TextRow("Selected", f"{selected_count:,}"),
        TextRow("Deleted", f"{deletion.count if deletion else 0:,}"),
    ]


def _build_crop_rows(editor: Editor) -> list[Row]:
    edits = editor.edits
    level_actions = {
        "Ground": editor.level_to_ground,
        "3 points": editor.begin_level_picking,
        "Clear": lambda: editor.set_level(None),
    }
    if editor.is_picking_level:
        level_status = f"Click point {len(editor.points) + 1} of 3"
    else:
        level_status = "Levelled: Z is up" if edits.level else "Not levelled: the file's axes"
    rows: list[Row] = [
        replace(_make_actions("Level", level_actions), selected_index=1 if editor.is_picking_level else None),
        TextRow("", level_status),
        ButtonGroup("Crop", ("Off", "On"), int(bool(edits.crop)), lambda index: editor.set_cropping(bool(index)), "c"),
    ]
    if edits.crop:
        rows += [_make_crop_slider(editor, np.array(edits.crop), axis) for axis in range(3)]
        sides = " x ".join(f"{side:.4g}" for side in np.subtract(*edits.crop[::-1]))
        rows.append(TextRow("Size", sides + " m" * bool(edits.scale)))
    return rows


def _make_crop_slider(editor: Editor, box: np.ndarray, axis: int) -> Slider:
    subject, transform = editor.state.source.subject, editor.edits.transform
    centre, unit = transform.transform_points(subject.centre)[axis], transform.scale * subject.radius / 2

    def on_move(handle_index: int, position: float) -> None:
        if editor.edits.crop:
            new_box = np.array(editor.edits.crop)
            limit = new_box[1 - handle_index, axis] + (2 * handle_index - 1) * _MIN_CROP_SIZE * unit
            value = centre + unit * np.sinh(_CROP_SINH_RANGE * (2 * position - 1))
            new_box[handle_index, axis] = (min, max)[handle_index](value, limit)
            editor.apply_edits(editor.edits.with_crop(new_box))

    positions = 0.5 + np.arcsinh((box[:, axis] - centre) / unit) / (2 * _CROP_SINH_RANGE)
    end_texts = tuple(_format_coordinate(bound, unit) for bound in box[:, axis])
    return Slider(f"   {'XYZ'[axis]}", tuple(positions.tolist()), "", on_move, end_texts=end_texts)


def _format_coordinate(value: float, unit: float) -> str:
    """To a thousandth of `unit`, however far `value` is from the origin."""
    return f"{value:.{max(0, 3 - int(np.floor(np.log10(unit))))}f}"


def _build_measure_rows(editor: Editor) -> list[Row]:
    def set_unit(index: int) -> None:
        editor.distance_unit = units[index]

    edits, points, units = editor.edits, editor.points, tuple(METRES_PER_UNIT)
    scale_text = "Unknown"
    if edits.scale is not None:
        scale_text = f"{edits.scale.metres_per_unit:.5g} m per unit" + ", from GPS" * (edits.scale.source == "gps")
    rows: list[Row] = [
        TextRow("Scale", scale_text),
        ButtonGroup("Unit", units, units.index(editor.distance_unit), set_unit),
    ]
    radius = edits.transform.scale * editor.state.source.subject.radius
    for number, point in enumerate(points, 1):
        coordinates = (_format_coordinate(value, radius / 10) for value in edits.transform.transform_points(point))
        rows.append(TextRow(f"Point {number}", "  ".join(coordinates)))
    if len(points) < 2:
        return [*rows, TextRow(f"Point {len(points) + 1}", "Click a surface")]
    rows.append(TextRow("Distance", editor.format_length(float(np.linalg.norm(points[1] - points[0])))))
    if edits.level is not None:
        rows.append(TextRow("Height", editor.format_length(abs((points[1] - points[0]) @ edits.level.rotation[2]))))
    typed_text = f"{editor.distance_text} {editor.distance_unit}" if editor.distance_text else "Type it, then Enter"
    return [
        *rows,
        TextRow("Real distance", typed_text),
        *(_make_keypad_row(editor, characters) for characters in _KEYPAD_ROWS),
        _make_actions(
            "",
            {
                "Set scale": editor.apply_distance,
                "Clear scale": lambda: editor.apply_edits(editor.edits.with_scale(None)),
            },
        ),
    ]


def _make_keypad_row(editor: Editor, characters: str) -> ButtonGroup:
    names = tuple(characters.replace("\b", "<"))
    return ButtonGroup("", names, None, lambda index: editor.type_distance(characters[index]))
