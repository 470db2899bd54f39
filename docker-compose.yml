# docker compose up                  the demo, at http://localhost:3000
# DUMPS=/path docker compose up      real dumps; docs/deploy.md has the other settings
# The exporter's first lines say how to sign in: docker compose logs exporter

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-check: &check
  interval: 10s
  timeout: 5s
  start_period: 60s

services:
  exporter:
    <<: *service
    build: .
    init: true
    user: ${EXPORTER_USER:-10001:10001}
    group_add: ["${DUMPS_GROUP:-10001}"]
    environment:
      DUMPS: ${DUMPS:-}
      EXPORTER_URL: ${EXPORTER_URL:-http://localhost:27519}
    entrypoint: [sh, -c]
    # Each user gets an index of its own, since one cannot write to another's.
    command:
      - |
        if [ -n "$$DUMPS" ]; then
          if [ ! -r "$$DUMPS" ] || { [ -d "$$DUMPS" ] && [ ! -x "$$DUMPS" ]; }; then
            echo "User $$(id -u) cannot read $$DUMPS. Set EXPORTER_USER to its owner," \
              "$$(stat -L -c %u:%g "$$DUMPS"), or DUMPS_GROUP to a group that can read it." >&2
            exit 1
          fi
          set -- serve "$$DUMPS" --state-dir "/var/lib/rollout-exporter/$$(id -u)"
        else
          set -- demo
        fi
        # Readable by Grafana's user. Only these two services mount the volume.
        token=/var/lib/rollout-exporter/token password=/var/lib/rollout-exporter/grafana-password
        for file in "$$token" "$$password"; do
          [ -s "$$file" ] || python -c "import secrets; print(secrets.token_hex(24))" > "$$file"
        done
        echo "Sign in to Grafana at http://localhost:3000 as admin, with the password $$(cat "$$password")"
        echo "Sign in to the exporter at $$EXPORTER_URL/?token=$$(cat "$$token")"
        exec rollout-exporter "$$@" --web.token-file "$$token" \
          --web.listen-address 0.0.0.0:27519 --web.external-url "$$EXPORTER_URL"
    volumes:
      # The same path inside as outside, so that runs and files go by their real names.
      - type: bind
        source: ${DUMPS:-/dev/null}
        target: ${DUMPS:-/no-dumps}
        read_only: true
      - exporter-index:/var/lib/rollout-exporter
    ports: ["127.0.0.1:27519:27519"]
    # The health check is in the Dockerfile.

  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.2
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
      - --web.external-url=http://localhost:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus
    ports: ["127.0.0.1:9090:9090"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.34.0
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes:
      - ./prometheus:/etc/alertmanager:ro
      - alertmanager-data:/alertmanager
    ports: ["127.0.0.1:9093:9093"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9093/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:13.2.8
    # The exporter makes Grafana's password and the data source's token.
    depends_on:
      exporter:
        condition: service_healthy
    volumes:
      - exporter-index:/run/rollout-exporter:ro
      - ./grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards/rollout-exporter:ro
      - grafana-data:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  exporter-index:
  prometheus-data:
  alertmanager-data:
  grafana-data:
