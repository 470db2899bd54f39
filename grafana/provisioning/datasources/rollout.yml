apiVersion: 1

datasources:
  - name: Prometheus
    uid: rollout-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    jsonData:
      timeInterval: 15s

  # The dashboards find this data source by its name. With several exporters, give each its own,
  # named "Rollout API <instance label>": see docs/deploy.md.
  - name: Rollout API
    uid: rollout-api
    type: yesoreyeram-infinity-datasource
    access: proxy
    url: &exporter http://exporter:27519
    jsonData:
      allowedHosts: [*exporter]
      auth_method: bearerToken
    secureJsonData:
      bearerToken: $__file{/run/rollout-exporter/token}
