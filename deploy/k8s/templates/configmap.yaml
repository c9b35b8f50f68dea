{{- if .Values.models }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ortserve.metadata" . | nindent 2 }}
data:
  {{- range $name, $model := .Values.models }}
  {{ quote $name }}: |
    {{- toYaml $model | nindent 4 }}
  {{- end }}
{{- end }}
