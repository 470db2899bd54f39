# Prometheus as docker-compose.yml runs it. docs/deploy.md shows what to copy into your own.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: rollout-exporter
    static_configs:
      - targets: [exporter:27519]
