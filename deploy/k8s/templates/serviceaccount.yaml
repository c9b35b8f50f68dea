{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "ortserve.serviceAccount" . | quote }}
  labels:
    {{- include "ortserve.labels" . | nindent 4 }}
  annotations: {{ toJson (.Values.serviceAccount.annotations | default dict) }}
automountServiceAccountToken: false
{{- end }}
