# Alert rules for Prometheus. Name this file under `rule_files`, and scrape as the job "cukiln".
groups:
  - name: cukiln
    rules:
      - alert: CukilnUnreachable
        expr: up{job="cukiln"} == 0
        for: 2m
        annotations:
          summary: The server does not answer, so programs compile locally.
      - alert: CukilnPartDown
        expr: cukiln_up == 0
        for: 2m
        annotations:
          summary: "The server cannot use its {{ $labels.part }}."
      # Remove this one if your workers scale to zero, or if uploads alone fill your cache.
      - alert: CukilnNoWorker
        expr: cukiln_workers == 0 and on (instance) cukiln_up{part="queue_redis"} == 1
        for: 5m
        annotations:
          summary: No worker is alive, so programs compile their misses locally.
      - alert: CukilnQueueIsLong
        expr: sum by (instance) (cukiln_jobs) > 4 * sum by (instance) (cukiln_slots > 0)
        for: 10m
        annotations:
          summary: There are over four jobs for each slot. Add workers.
      - alert: CukilnHitRateIsLow
        expr: >
          sum(increase(cukiln_requests_total{outcome=~"hit|local_hit"}[1h]))
          / (sum(increase(cukiln_requests_total[1h])) > 100) < 0.5
        for: 30m
        annotations:
          summary: Under half of the last hour's requests were hits. See the dashboard's misses.
