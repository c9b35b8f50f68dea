# The chart puts its release's labels and its latency threshold in; Compose uses this file as it is.
groups:
  - name: ortserve
    rules:
      # A pod that is down or deleted has no series. One that is loading answers scrapes, so `up` would miss it.
      - alert: OrtserveDown
        expr: |
          (max by (job, namespace) (ortserve_model_ready{job="ortserve"}) or 0 * absent(ortserve_model_ready{job="ortserve"}))
          < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No pod of {{ $labels.job }} has a ready model, or Prometheus can reach none."
      - alert: OrtserveDeviceFailed
        expr: |
          sum by (job, namespace, pod, model) (increase(ortserve_device_failures_total{job="ortserve"}[15m]))
          > 0
        labels: {severity: warning}
        annotations:
          summary: "The device of {{ $labels.model }} failed in the last 15 minutes. The pod's log has the error."
      - alert: OrtserveErrors
        expr: |
          sum by (job, namespace, model) (rate(ortserve_requests_total{job="ortserve",status=~"5.."}[5m]))
          / sum by (job, namespace, model) (rate(ortserve_requests_total{job="ortserve"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} fail or time out."
      - alert: OrtserveSlow
        expr: |
          histogram_quantile(0.99, sum by (job, namespace, model, le) (rate(ortserve_answer_seconds_bucket{job="ortserve"}[5m])))
          > 1.0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 latency of {{ $labels.model }} is over its objective."
      - alert: OrtserveShedding
        expr: |
          sum by (job, namespace, model) (rate(ortserve_requests_total{job="ortserve",status="429"}[5m]))
          / sum by (job, namespace, model) (rate(ortserve_requests_total{job="ortserve"}[5m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests for {{ $labels.model }} are refused as overload. Add replicas."
      - alert: OrtserveLoadFailed
        expr: |
          max by (job, namespace, model) (
            ortserve_model_load_failed{job="ortserve"} unless ignoring (reason) (ortserve_rollout_stopped{job="ortserve"} == 1)
          )
          > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The latest load or reload of {{ $labels.model }} failed. GET /models says why."
      - alert: OrtserveRolloutStopped
        expr: |
          max by (job, namespace, model, reason) (ortserve_rollout_stopped{job="ortserve"})
          > 0
        labels: {severity: warning}
        annotations:
          summary: "The guard refused an edit of {{ $labels.model }} ({{ $labels.reason }}). Undo the edit: only a pod whose cache holds the accepted version keeps refusing it, and one with an empty cache would serve it."
      - alert: OrtserveRolloutUnchecked
        expr: |
          max by (job, namespace, model) (ortserve_rollout_unchecked{job="ortserve"})
          > 0
        labels: {severity: info}
        annotations:
          summary: "A pod serves {{ $labels.model }} without comparing it, since its cache held no accepted version. That is normal at a first deployment; otherwise set cache.existingClaim."
      - alert: OrtserveStoreUnreachable
        expr: |
          max by (job, namespace) (ortserve_store_failures{job="ortserve"})
          > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot read its object store, and serves its cached copy. The pod's log has the error."
      - alert: OrtserveOnFallback
        expr: |
          max by (job, namespace, model) (ortserve_model_on_fallback{job="ortserve"})
          > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} is not on its preferred device. GET /models says why."
      # Not by model: all of them share the cause, and there may be hundreds.
      - alert: OrtserveModelsThrashing
        expr: |
          sum by (job, namespace, pod) (increase(ortserve_model_thrashes_total{job="ortserve"}[5m]))
          > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A pod of {{ $labels.job }} keeps loading models that it has just unloaded for lack of memory. Raise maxModelMemory, or spread the models over more releases."
      - alert: OrtserveKeysFileBroken
        expr: |
          max by (job, namespace) (ortserve_keys_file_broken{job="ortserve"})
          > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The latest edit of the keys file of {{ $labels.job }} is broken. Running pods keep the old keys, and new ones cannot start. The pod's log has the error."
