"""The source of the dashboards. `make dashboards` writes their JSON into grafana/dashboards.

A reason or status has one colour in every panel and on the pages only if exporter/colours.py has
it. The oldest Grafana is set by the newest option in use: `styleField` of tables came in 12.3.
"""
