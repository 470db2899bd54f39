"""The dashboards, run against an exporter and a real Prometheus by Grafana's npm libraries.

`@grafana/schema` checks the options' types, `scenes` runs the variables and the grid, `data` the
transformations, overrides and links, and `ui` draws tables and lines in Chromium. The scatter and
the bars are approximations, and stand-ins modelled on the Prometheus and Infinity plugins turn the
answers into frames, since Grafana publishes neither its panels nor those as libraries.

Grafana ignores an unknown metric, transformation, column, override or link variable without an
error. These tests fail on each, and plant each mistake to prove that it is found.
"""
