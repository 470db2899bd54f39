"""The body of /metrics. See docs/metrics.md."""
