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
