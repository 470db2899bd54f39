FROM python:3.11.14-slim-trixie AS build
WORKDIR /src
COPY pyproject.toml README.md requirements.lock ./
COPY docs/runbook.md docs/
COPY prometheus prometheus/
COPY grafana grafana/
COPY exporter exporter/
RUN python -m venv /usr/local/rollout-exporter
RUN /usr/local/rollout-exporter/bin/pip install --constraint requirements.lock ".[all]"

FROM python:3.11.14-slim-trixie
COPY --from=build /usr/local/rollout-exporter /usr/local/rollout-exporter
# Open to every user, because private dumps need the container to run as their owner.
RUN mkdir -p -m 1777 /var/lib/rollout-exporter
ENV PATH=/usr/local/rollout-exporter/bin:$PATH
USER 10001:10001
EXPOSE 27519
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s \
    CMD ["python", "-c", "import http.client; c = http.client.HTTPConnection('127.0.0.1:27519'); c.request('GET', '/-/healthy'); assert c.getresponse().status == 200"]
ENTRYPOINT ["rollout-exporter"]
CMD ["demo", "--web.open", "--web.listen-address", "0.0.0.0:27519"]
