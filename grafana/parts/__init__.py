"""Building blocks of a dashboard, as small functions over Grafana's JSON."""

from typing import Any

Json = dict[str, Any]
