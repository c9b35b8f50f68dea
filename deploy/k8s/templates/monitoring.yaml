{{- if .Values.monitoring.enabled }}
{{- $labels := merge (include "ortserve.labels" . | fromYaml) .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "ortserve.name" . }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "ortserve.selector" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: metrics
      path: /metrics
      interval: {{ .Values.monitoring.interval }}
      # The alerts and the autoscaler's query expect this, and not the name of the Service.
      relabelings: [{action: replace, targetLabel: job, replacement: {{ include "ortserve.name" . }}}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "ortserve.name" . }}
  labels: {{ toJson $labels }}
spec:
  {{- $rules := .Files.Get "files/alerts.yaml" | replace `job="ortserve"` (include "ortserve.series" .) }}
  {{- $rules | replace "> 1.0" (printf "> %v" .Values.monitoring.p99Seconds) | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "ortserve.name" . }}-dashboard
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  ortserve.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
