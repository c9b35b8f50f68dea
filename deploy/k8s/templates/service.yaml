apiVersion: v1
kind: Service
metadata:
  {{- include "ortserve.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "ortserve.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
    {{- if (.Values.grpc).enabled }}
    - {name: grpc, port: {{ .Values.grpc.port | default 8001 }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
{{- if .Values.monitoring.enabled }}
---
# This port needs no key, so it stays off the Service above, which may be reachable from outside the cluster.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "ortserve.name" . }}-metrics
  labels:
    {{- include "ortserve.labels" . | nindent 4 }}
    app.kubernetes.io/component: metrics
spec:
  type: ClusterIP
  clusterIP: None
  selector:
    {{- include "ortserve.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ include "ortserve.metricsPort" . }}, targetPort: metrics}
{{- end }}
