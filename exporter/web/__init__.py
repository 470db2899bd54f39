"""The HTTP side: /metrics, the JSON API and the pages."""
