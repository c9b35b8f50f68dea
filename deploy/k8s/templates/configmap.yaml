{{- if .Values.models }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "ortserve.metadata" . | nindent 2 }}
data:
  {{- range $name, $model := .Values.models }}
  {{- if and (hasKey $model "rollout") (not $.Values.watch) }}
  {{- fail (printf "models.%s.rollout needs `watch: true`: new pods have no old version to compare with" $name) }}
  {{- end }}
  {{ quote $name }}: |
    {{- include "ortserve.modelYaml" (list $name $model) | trim | nindent 4 }}
  {{- end }}
{{- end }}
