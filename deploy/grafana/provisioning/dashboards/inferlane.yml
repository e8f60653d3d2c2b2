apiVersion: 1
providers:
  - name: inferlane
    type: file
    options:
      path: /var/lib/grafana/dashboards
