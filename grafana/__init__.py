"""Source of the dashboards in grafana/dashboards. `python -m grafana.generate` writes them."""
