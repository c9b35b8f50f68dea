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

{{/* Empty if callers need no key. */}}
{{- define "ortserve.hasKey" -}}
{{- or .Values.apiKey.existingSecret (.Values.keysFile).existingSecret "" -}}
{{- end }}

{{/* A whole folder is mounted, because the kubelet never updates a subPath. */}}
{{- define "ortserve.keysVolume" -}}
name: keys
secret:
  secretName: {{ quote .Values.keysFile.existingSecret }}
  items: [{key: {{ .Values.keysFile.key | default "keys.yaml" | quote }}, path: keys.yaml}]
{{- end }}

{{- define "ortserve.metricsPort" -}}
{{- (.Values.metrics).port | default 8002 -}}
{{- end }}

{{- define "ortserve.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- $account.name | default (ternary (include "ortserve.name" .) "" (eq (toString $account.create) "true")) -}}
{{- end }}

{{/*
Takes a model's name and its values, and writes its model.yaml. There the first version takes the traffic that is left,
but Helm sorts keys by name. So the version that has neither `traffic` nor `shadow` is written first.
*/}}
{{- define "ortserve.modelYaml" -}}
{{- $model := index . 1 -}}
{{- with omit $model "versions" }}{{ toYaml . }}{{ end }}
{{- if $model.versions }}
{{- $plain := list }}
{{- $total := 0.0 }}
{{- range $name, $version := $model.versions }}
{{- if not (or (hasKey ($version | default dict) "traffic") (hasKey ($version | default dict) "shadow")) }}
{{- $plain = append $plain $name }}
{{- end }}
{{- $share := toString (($version).traffic | default 0) }}
{{- $total = addf $total (divf (trimSuffix "%" $share) (ternary 100 1 (hasSuffix "%" $share))) }}
{{- end }}
{{- if and (ne (len $plain) 1) (lt (float64 $total) 0.999999) (gt (len $model.versions) 1) }}
{{- fail (printf "models.%s.versions: Helm forgets their order, so give every version but one a `traffic` or `shadow` key, or make `traffic` add up to 1" (index . 0)) }}
{{- end }}
versions:
{{- range concat $plain (keys $model.versions | sortAlpha) | uniq }}
  {{ quote . }}: {{ toJson (get $model.versions . | default dict) }}
{{- end }}
{{- end }}
{{- end }}
