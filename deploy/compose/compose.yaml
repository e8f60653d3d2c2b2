# One machine, with Prometheus and Grafana. Nothing here has keys or passwords, so every port is
# published on loopback only.
name: inferlane

services:
  inferlane:
    image: inferlane:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      target: cpu
    pull_policy: build
    command:
      - serve
      - /etc/inferlane/inferlane.toml
      - --bind=tcp://0.0.0.0:5570
      - --metrics=0.0.0.0:9570
      - --http=0.0.0.0:8000
      - --grpc=0.0.0.0:8001
      - --insecure
    ports:
      - 127.0.0.1:5570:5570
      - 127.0.0.1:8000:8000
      - 127.0.0.1:8001:8001
    volumes:
      - ./inferlane.toml:/etc/inferlane/inferlane.toml:ro
      # For copies of the models in service, and the gateway's unread responses. /tmp would keep them in memory.
      - /var/tmp
      - state:/var/lib/inferlane
    # Each source takes 16 MiB, and Docker's default is 64.
    shm_size: 1gb
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:9570/readyz')"]
      interval: 10s
      start_period: 10m
    # Longer than drain_timeout_s.
    stop_grace_period: 45s
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/inferlane.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  state:
  prometheus:
