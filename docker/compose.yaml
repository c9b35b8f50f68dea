# docker compose -f docker/compose.yaml up: ortserve on port 8000, Prometheus on 9090 and Grafana on 3000.
name: ortserve
services:
  ortserve:
    build: {context: .., dockerfile: docker/Dockerfile, target: full}
    ports: ["127.0.0.1:8000:8000"]
    environment:
      - HF_TOKEN
      - ORTSERVE_METRICS_PORT=8002  # needs no key, so it is not published
    volumes: ["cache:/cache"]
    read_only: true
    stop_grace_period: 130s
  prometheus:
    image: docker.io/prom/prometheus:v2.53.4
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/k8s/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
  grafana:
    image: docker.io/grafana/grafana:11.6.1
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/ortserve.json
    volumes:
      - ./monitoring/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ../deploy/k8s/files/dashboard.json:/dashboards/ortserve.json:ro
volumes:
  cache:
