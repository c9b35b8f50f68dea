{{- with .Values.autoscaling }}
{{- if eq .mode "cpu" }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "ortserve.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "ortserve.name" $ }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .cpuPercent }}}
{{- else if eq .mode "queue" }}
{{- if not $.Values.monitoring.enabled }}
{{- fail "autoscaling.mode queue needs monitoring.enabled: its ServiceMonitor is what gives Prometheus the queue's metric" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "ortserve.metadata" $ | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ include "ortserve.name" $ }}}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ .maxReplicas }}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling.mode queue needs autoscaling.prometheusUrl" .prometheusUrl | quote }}
        query: sum(avg_over_time(ortserve_queued_work_seconds{ {{- include "ortserve.series" $ -}} }[1m]))
        # Otherwise KEDA takes a query without data for an empty queue, and scales down.
        ignoreNullValues: "false"
        threshold: {{ quote .queuedSeconds }}
{{- end }}
{{- end }}
