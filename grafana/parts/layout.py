"""Places panels on Grafana's grid and wraps them into a dashboard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from grafana.parts import Json

_GRID_WIDTH = 24


@dataclass(frozen=True)
class Line:
    """Panels side by side, equally wide unless `widths` says otherwise."""

    height: int
    panels: Sequence[Json]
    widths: Sequence[int] = ()


@dataclass(frozen=True)
class Folded:
    """A row whose panels send no query until it is opened."""

    title: str
    lines: Sequence[Line]


def dashboard(
    uid: str,
    title: str,
    description: str,
    *,
    variables: Sequence[Json],
    links: Sequence[Json],
    lines: Sequence[Line],
    folded: Sequence[Folded] = (),
    refresh: str = "",
) -> Json:
    ids = count(1)
    panels = list(_place(lines, ids, top=0))
    top = sum(line.height for line in lines)
    for section in folded:
        row = {"type": "row", "title": section.title, "id": next(ids), "collapsed": True}
        position = {"x": 0, "y": top, "w": _GRID_WIDTH, "h": 1}
        inside = list(_place(section.lines, ids, top=top + 1))
        panels.append(row | {"gridPos": position, "panels": inside})
        top += 1 + sum(line.height for line in section.lines)
    return {
        "uid": uid,
        "title": f"Rollouts / {title}",
        "description": description,
        "tags": ["rollout-exporter"],
        "schemaVersion": 42,
        "time": {"from": "now-24h", "to": "now"},
        "refresh": refresh,
        "links": [_header_link(link) for link in links],
        "templating": {"list": list(variables)},
        "panels": panels,
    }


def _place(lines: Sequence[Line], ids: Iterator[int], top: int) -> Iterator[Json]:
    for line in lines:
        widths = line.widths or [_GRID_WIDTH // len(line.panels)] * len(line.panels)
        left = 0
        for panel, width in zip(line.panels, widths, strict=True):
            position = {"x": left, "y": top, "w": width, "h": line.height}
            yield {"id": next(ids), "gridPos": position} | panel
            left += width
        top += line.height


def _header_link(link: Json) -> Json:
    return {
        "type": "link",
        "icon": "external link" if link.get("targetBlank") else "dashboard",
        "tooltip": "",
        "tags": [],
        "asDropdown": False,
        "includeVars": False,
        "keepTime": False,
        "targetBlank": False,
    } | link
