# A job for the cluster's Prometheus, which must be allowed to list and watch pods.
scrape_configs:
  - job_name: inferlane
    scrape_interval: 5s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - role: pod
            label: app.kubernetes.io/name=inferlane,app.kubernetes.io/component=broker
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: metrics
        action: keep
      - source_labels: [__meta_kubernetes_namespace]
        target_label: namespace
      # A broker keeps its pod's name when it is replaced, but not its address.
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance
