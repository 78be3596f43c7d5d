rule_files: [../../docs/alerts.yml]
tests:
  - name: a healthy farm that then loses its queue, and much later its server
    interval: 1m
    input_series:
      - {series: 'up{job="cukiln", instance="a"}', values: 1x40 0x10}
      - {series: 'cukiln_up{instance="a", part="queue_redis"}', values: 1x20 0x20}
      - {series: 'cukiln_workers{instance="a"}', values: 2x20 0x20}
      - {series: 'cukiln_slots{instance="a"}', values: 8x20 0x20}
      - {series: 'cukiln_jobs{instance="a", stage="assembler"}', values: 30x20}
      - {series: 'cukiln_requests_total{outcome="hit"}', values: 0+90x50}
      - {series: 'cukiln_requests_total{outcome="compiled"}', values: 0+10x50}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
    alert_rule_test:
      - alertname: CukilnPartDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a, part: queue_redis}
            exp_annotations: {summary: The server cannot use its queue_redis.}
      - {alertname: CukilnNoWorker, eval_time: 30m, exp_alerts: []}
      - alertname: CukilnUnreachable
        eval_time: 45m
        exp_alerts:
          - exp_labels: {instance: a, job: cukiln}
            exp_annotations: {summary: "The server does not answer, so programs compile locally."}
  - name: a cold farm that falls behind, and then loses its workers
    interval: 1m
    input_series:
      - {series: 'cukiln_up{instance="a", part="queue_redis"}', values: 1x60}
      - {series: 'cukiln_workers{instance="a"}', values: 1x20 0x40}
      - {series: 'cukiln_slots{instance="a"}', values: 2x20 0x40}
      - {series: 'cukiln_jobs{instance="a", stage="assembler"}', values: 9x20 0x40}
      - {series: 'cukiln_requests_total{outcome="hit"}', values: 0+10x60}
      - {series: 'cukiln_requests_total{outcome="compiled"}', values: 0+20x60}
    alert_rule_test:
      - alertname: CukilnQueueIsLong
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: a}
            exp_annotations: {summary: There are over four jobs for each slot. Add workers.}
      - alertname: CukilnNoWorker
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: a}
            exp_annotations: {summary: "No worker is alive, so programs compile their misses locally."}
      - alertname: CukilnHitRateIsLow
        eval_time: 50m
        exp_alerts:
          - exp_annotations:
              summary: Under half of the last hour's requests were hits. See the dashboard's misses.
