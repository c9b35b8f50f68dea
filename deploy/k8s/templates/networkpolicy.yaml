{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "ortserve.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "ortserve.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}, {port: metrics}{{ if (.Values.grpc).enabled }}, {port: grpc}{{ end }}]
      from: {{ toJson (prepend .Values.networkPolicy.from (dict "podSelector" dict)) }}
{{- end }}
