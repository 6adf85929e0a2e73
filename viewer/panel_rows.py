"""Builds the panel's controls from the viewer's state."""

from collections.abc import Mapping
from functools import partial
from math import log
from typing import Any

import numpy as np

from .edit_rows import build_edit_rows
from .editor import Editor
from .render_options import BACKGROUNDS
from .state import ViewerState
from .widgets import ButtonGroup, Row, Slider

_MIN_FOV_DEGREES, _MAX_FOV_DEGREES = 10, 120


def build_panel_rows(editor: Editor) -> list[Row]:
    """The controls of the current tab."""
    return build_view_rows(editor.state) if editor.tab == "view" else build_edit_rows(editor)


def build_tab_buttons(editor: Editor) -> ButtonGroup:
    tabs = editor.tabs
    names = tuple(map(str.capitalize, tabs))
    return ButtonGroup("", names, tabs.index(editor.tab), lambda index: editor.set_tab(tabs[index]), "v")


def build_view_rows(state: ViewerState) -> list[Row]:
    options, scene = state.options, state.device_scene.scene
    modes = [(mode.capitalize(), mode) for mode in state.modes]
    rows: list[Row] = []
    if state.is_paused is not None:
        rows.append(ButtonGroup("Training", ("Run", "Pause"), int(state.is_paused), partial(_set_paused, state)))
    rows += [
        _make_option_buttons(state, "Mode", "mode", dict(modes[:3]), "m"),
        _make_option_buttons(state, "", "mode", dict(modes[3:])),
    ]
    if options.mode == "mesh":
        surfaces = ["grey", "colours", *["texture"] * bool(state.source.textured_mesh_path)]
        rows.append(
            _make_option_buttons(state, "Surface", "mesh_surface", {name.capitalize(): name for name in surfaces})
        )
    else:
        rows.append(_make_option_buttons(state, "Show", "dimensions", {"Both": "both", "2D": "2d", "3D": "3d"}, "o"))
        if options.scale_ratio is not None and (options.mode == "dimension" or options.dimensions != "both"):
            rows.append(_make_log_slider(state, "Ratio", "scale_ratio", 2, 100))
        other_projection = "exact" if scene.projection == "affine" else "affine"
        projections = {name.capitalize(): name if name == other_projection else None for name in ("exact", "affine")}
        rows.append(_make_option_buttons(state, "Projection", "projection", projections, "x"))
        if max_degree := scene.gaussians.sh_degree:
            degrees = {str(degree): degree if degree < max_degree else 3 for degree in range(max_degree + 1)}
            rows.append(_make_option_buttons(state, "SH degree", "sh_degree", degrees, "h"))
        rows.append(_make_log_slider(state, "Scale", "splat_scale", 0.05, 2))
    backgrounds = {name.capitalize(): colour for name, colour in BACKGROUNDS.items()}
    rows.append(_make_option_buttons(state, "Background", "background", backgrounds, "b"))
    rows.append(_make_fov_slider(state))
    if state.source.views:
        rows += [
            ButtonGroup(
                "Camera", ("Left: previous", "Right: next"), None, lambda index: state.cycle_view(2 * index - 1)
            ),
            ButtonGroup(
                "Compare",
                ("Photograph", "Error map"),
                int(state.shows_error),
                lambda index: state.set_error_visibility(bool(index)),
                "n",
            ),
            ButtonGroup("Frusta", ("Off", "On"), int(state.shows_frusta), partial(_set_frusta_visibility, state), "g"),
        ]
    return rows


def _set_paused(state: ViewerState, is_paused: int) -> None:
    state.is_paused = bool(is_paused)


def _set_frusta_visibility(state: ViewerState, is_visible: int) -> None:
    state.shows_frusta = bool(is_visible)


def _make_option_buttons(
    state: ViewerState, label: str, option_name: str, values: Mapping[str, Any], key: str = ""
) -> ButtonGroup:
    option_values, current_value = list(values.values()), getattr(state.options, option_name)
    selected_index = option_values.index(current_value) if current_value in option_values else None
    return ButtonGroup(
        label,
        tuple(values),
        selected_index,
        lambda index: state.update_options(**{option_name: option_values[index]}),
        key,
    )


def _make_log_slider(state: ViewerState, label: str, option_name: str, min_value: float, max_value: float) -> Slider:
    def on_move(_: int, position: float) -> None:
        state.update_options(**{option_name: float(f"{min_value * (max_value / min_value) ** position:.2g}")})

    value = getattr(state.options, option_name)
    return Slider(label, (log(value / min_value) / log(max_value / min_value),), f"{value:g}", on_move)


def _make_fov_slider(state: ViewerState) -> Slider:
    camera, span = state.camera, _MAX_FOV_DEGREES - _MIN_FOV_DEGREES
    degrees = float(np.degrees(2 * np.arctan(camera.height / 2 / camera.fy)))
    return Slider(
        "FOV",
        ((degrees - _MIN_FOV_DEGREES) / span,),
        f"{degrees:.0f}°",
        lambda _, position: state.set_field_of_view(round(_MIN_FOV_DEGREES + position * span)),
    )
