apiVersion: 1

providers:
  - name: rollout-exporter
    type: file
    folder: Rollouts
    options:
      path: /etc/grafana/dashboards/rollout-exporter
