global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: inferlane
    static_configs:
      - targets: ["inferlane:9570"]
