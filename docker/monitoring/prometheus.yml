global:
  scrape_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: ortserve
    static_configs:
      - targets: ["ortserve:8002"]
