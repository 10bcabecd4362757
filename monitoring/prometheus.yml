# For a daemon on this machine that was started with: emad --metrics-listen 127.0.0.1:7412
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: emad
    static_configs:
      - targets: ["127.0.0.1:7412"]
