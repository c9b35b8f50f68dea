{{- if .Values.models }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ortserve.metadata" . | nindent 2 }}
data:
  {{- range $name, $model := .Values.models }}
  {{ quote $name }}: |
    {{- include "ortserve.modelYaml" (list $name $model) | trim | nindent 4 }}
  {{- end }}
{{- end }}
