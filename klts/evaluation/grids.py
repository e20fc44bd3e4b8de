"""Grids of settings, in named groups that each make one curve."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from klts.config import SETTING_NAMES, Setting
from klts.errors import KltsError, make_unknown_name_error
from klts.presets import read_macros

Grid = Mapping[str, Mapping[str, Any]]
MAX_SETTINGS = 1000


class GridPoint(NamedTuple):
    group: str
    label: str  # the values that vary within the group
    setting: Setting


def expand_grid(grid: Grid | str, shared: Mapping[str, Any]) -> list[GridPoint]:
    """A group gives each of its fields a value or a list of values, and means all their combinations.

    `grid` may also be a gin file that sets GRID. What a group leaves out comes from `shared`.
    """
    if isinstance(grid, str):
        grid = read_macros([grid]).get("GRID", {})
    if not isinstance(grid, Mapping) or not grid or not all(isinstance(g, Mapping) for g in grid.values()):
        raise KltsError("GRID must map names to groups, such as {'mine': {'sigma': [0.1, 1]}}")
    points: list[GridPoint] = []
    for group, fields in grid.items():
        for name in fields.keys() - set(SETTING_NAMES):
            raise KltsError(f"GRID group {group!r}: {make_unknown_name_error('setting', name, SETTING_NAMES)}")
        axes = {name: values for name, values in fields.items() if isinstance(values, list | tuple)}
        if not 0 < math.prod(map(len, axes.values())) <= MAX_SETTINGS - len(points):
            raise KltsError(f"GRID group {group!r}: a grid needs from 1 to {MAX_SETTINGS} settings")
        for values in itertools.product(*axes.values()):
            varied = dict(zip(axes, values, strict=True))
            label = ", ".join(f"{name} {getattr(value, '__name__', value)}" for name, value in varied.items())
            try:
                points.append(GridPoint(str(group), label, Setting(**{**shared, **fields, **varied})))
            except KltsError as error:
                raise KltsError(f"GRID group {group!r}: {error}") from error
    return points


def build_sigma_grid(sigmas: Sequence[float]) -> Grid:
    """Returns a group of `sigmas`, beside the default grid's plain top-p."""
    baseline = read_macros(["configs/quick.gin"])["GRID"]["baseline top-p"]
    return {"baseline top-p": baseline, "guided": {"sigma": list(sigmas)}}
