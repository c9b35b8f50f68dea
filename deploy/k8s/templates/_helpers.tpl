{{- define "ortserve.name" -}}
{{- ternary .Release.Name (printf "%s-ortserve" .Release.Name) (contains "ortserve" .Release.Name) | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "ortserve.selector" -}}
app.kubernetes.io/name: ortserve
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "ortserve.labels" -}}
{{ include "ortserve.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "ortserve.metadata" -}}
name: {{ include "ortserve.name" . }}
labels:
  {{- include "ortserve.labels" . | nindent 2 }}
{{- end }}

{{- define "ortserve.image" -}}
{{- $repository := required "set image.repository to the image that you built and pushed" .Values.image.repository -}}
{{- printf "%s:%s" $repository (.Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.image.flavour)) | quote -}}
{{- end }}

{{/* The labels that a ServiceMonitor gives this release's series. */}}
{{- define "ortserve.series" -}}
job="{{ include "ortserve.name" . }}",namespace="{{ .Release.Namespace }}"
{{- end }}

{{/* What the `restricted` Pod Security level asks of a pod, and then of a container. */}}
{{- define "ortserve.pod" -}}
automountServiceAccountToken: false
# Otherwise a Service named ortserve would set ORTSERVE_PORT.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  supplementalGroups: {{ toJson .Values.supplementalGroups }}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "ortserve.container" -}}
image: {{ include "ortserve.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a variable's name, and a {existingSecret, key} from the values. */}}
{{- define "ortserve.secretEnv" -}}
{{- $secret := index . 1 -}}
{{- if $secret.existingSecret }}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ quote $secret.existingSecret }}, key: {{ quote $secret.key }}}
{{- end }}
{{- end }}
