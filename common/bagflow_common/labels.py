"""The labels by which an agent describes its place in the network. See docs/design/placement.md."""

from collections.abc import Mapping
from functools import lru_cache

from bagflow_common.errors import BadInput
from bagflow_common.units import parse_size, shorten

Point = tuple[int, ...]

MAX_TORUS_POINTS = 4096


def check_labels(labels: Mapping[str, str]) -> None:
    """Raises BadInput for a label that placement reads and cannot understand."""
    if "uplink" in labels:
        try:
            bandwidth = parse_size(labels["uplink"])
        except BadInput as error:
            raise BadInput(f"the label uplink is in bytes a second: {error}") from None
        if not bandwidth:
            raise BadInput("the label uplink must be above 0")
    if labels.get("topology", "star") not in ("sites", "star"):
        raise BadInput(
            f"the label topology is sites or star, not {shorten(labels['topology'])}; "
            "a torus has the labels torus=X,Y,Z and torus-size=X,Y,Z"
        )
    if labels.get("topology") == "star" and not labels.get("site"):
        raise BadInput("the label topology=star needs the label site=NAME beside it")
    if ("torus" in labels) != ("torus-size" in labels):
        raise BadInput("the labels torus=X,Y,Z and torus-size=X,Y,Z go together")
    if "torus" in labels and not torus_place(labels):
        raise BadInput(
            f"the labels torus={shorten(labels['torus'])} and torus-size={shorten(labels['torus-size'])} must be "
            f"three whole numbers each, counting from 0 to below the size, with {MAX_TORUS_POINTS:,} points at most"
        )


def torus_place(labels: Mapping[str, str]) -> tuple[Point, Point] | None:
    """The agent's point, and the size of its torus."""
    return _torus_place(labels.get("torus", ""), labels.get("torus-size", ""))


@lru_cache(maxsize=MAX_TORUS_POINTS)
def _torus_place(point_text: str, size_text: str) -> tuple[Point, Point] | None:
    try:
        x, y, z = map(int, point_text.split(","))
        width, depth, height = map(int, size_text.split(","))
    except ValueError:
        return None
    fits = 0 <= x < width and 0 <= y < depth and 0 <= z < height and width * depth * height <= MAX_TORUS_POINTS
    return ((x, y, z), (width, depth, height)) if fits else None
