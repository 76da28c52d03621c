{{/* Takes the chart's root and a component's name. */}}
{{- define "ckptd.selector" -}}
app.kubernetes.io/name: ckptd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes a value's name and the value. Gives MiB, as the buffer and the rest are added up. */}}
{{- define "ckptd.mebibytes" -}}
{{- $size := last . | toString | nospace | trimSuffix "B" }}
{{- if not (regexMatch `^[0-9]*\.?[0-9]+[MGT]i$` $size) }}
{{- fail (printf "%s: %v is not a size in Mi, Gi or Ti. Write it like 64Gi." (first .) (last .)) }}
{{- end }}
{{- $unit := get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (regexFind "[MGT]i" $size) }}
{{- mulf (regexFind "[0-9.]+" $size) $unit | ceil | int64 }}
{{- end }}

{{- define "ckptd.store" -}}
{{- $store := trim .Values.store | required "store: name the store, as in --set store=s3://bucket/runs." }}
{{- $lasts := contains "://" $store | and (not (hasPrefix "file://" $store)) }}
{{- range .Values.volumeMounts }}
{{- $lasts = hasPrefix (printf "%s/" (trimSuffix "/" .mountPath)) (printf "%s/" (trimPrefix "file://" $store)) | or $lasts }}
{{- end }}
{{- if not $lasts }}
{{- fail (printf "store: %s would be a folder inside the pod. Name a bucket, as in s3://bucket/runs, or a folder in one of volumeMounts." $store) }}
{{- end }}
{{- $store }}
{{- end }}

{{/* The repository may have its own tag or digest. `--set` makes a number of a tag such as 20261230. */}}
{{- define "ckptd.image" -}}
{{- $image := .Values.image }}
{{- $tag := kindIs "string" $image.tag | ternary $image.tag (toJson $image.tag) }}
{{- if regexMatch "[:@]" (base $image.repository) }}
{{- if $tag }}{{ fail "image: the repository has a tag already. Take that out, or leave image.tag empty." }}{{ end }}
{{- quote $image.repository }}
{{- else }}
{{- printf "%s%s%s" $image.repository (contains ":" $tag | ternary "@" ":") ($tag | default .Chart.AppVersion) | quote }}
{{- end }}
{{- end }}

{{/* A map of labels or annotations. Kubernetes takes only text, and `--set` makes numbers and booleans. */}}
{{- define "ckptd.texts" -}}
{{- $texts := dict }}
{{- range $name, $value := . }}
{{- $_ := kindIs "string" $value | ternary $value (toJson $value) | set $texts $name }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{- define "ckptd.serverName" -}}
{{ required "tls.serverName: give a name in the certificate, as sidecars reach each other by address." .Values.tls.serverName | quote }}
{{- end }}

{{/* Takes the same as ckptd.selector. */}}
{{- define "ckptd.podLabels" -}}
{{ merge (include "ckptd.selector" . | fromYaml) (first .).Values.podLabels | include "ckptd.texts" }}
{{- end }}

{{/* What the specs of both kinds of pod have. */}}
{{- define "ckptd.pod" -}}
serviceAccountName: {{ .Values.serviceAccount.name | default .Release.Name | quote }}
# It never calls Kubernetes. The clouds mount tokens of their own.
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - {{ kindIs "string" . | ternary (dict "name" .) . | toJson }}
{{- end }}
{{- end }}
securityContext:
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What both kinds of container have. */}}
{{- define "ckptd.container" -}}
{{- $scheme := .Values.tls.secret | empty | ternary "HTTP" "HTTPS" -}}
image: {{ include "ckptd.image" . }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- with .Values.storeSecret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
startupProbe:
  httpGet: {path: /readyz, port: {{ .Values.ports.http }}, scheme: {{ $scheme }}}
  periodSeconds: 1
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: {{ .Values.ports.http }}, scheme: {{ $scheme }}}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: {{ .Values.ports.http }}, scheme: {{ $scheme }}}
  timeoutSeconds: 10
  failureThreshold: 6
securityContext:
  runAsNonRoot: true
  runAsUser: 8477
  runAsGroup: {{ int64 .Values.group }}
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "ckptd.env" -}}
- {name: CKPTD_STORE, value: {{ include "ckptd.store" . | quote }}}
- name: CKPTD_READ_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.tokenSecret }}, key: read-token}
{{- if .Values.tls.secret }}
- {name: CKPTD_TLS_CERT, value: /run/ckptd-tls/tls.crt}
- {name: CKPTD_TLS_KEY, value: /run/ckptd-tls/tls.key}
- {name: CKPTD_TLS_CA, value: /run/ckptd-tls/ca.crt}
- {name: CKPTD_TLS_NAME, value: {{ include "ckptd.serverName" . }}}
{{- end }}
{{- range $name, $value := merge (include "ckptd.texts" .Values.env | fromJson) (dict "CKPTD_LOG_FORMAT" "json") }}
{{- if regexMatch "^CKPTD_(STORE|(BUFFER|SPILL)_(DIR|SIZE)|LISTEN|GROUP|HTTP|NODE_NAME|ADVERTISE|BULK_PORT|DRAIN_TIMEOUT|(READ_)?TOKEN)$" $name }}
{{- fail (printf "env: the chart sets %s itself. Use its own value for that, such as bufferSize, spill, ports or tokenSecret." $name) }}
{{- end }}
- {name: {{ quote $name }}, value: {{ quote $value }}}
{{- end }}
{{- end }}

{{- define "ckptd.fullToken" -}}
- name: CKPTD_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ quote .Values.tokenSecret }}, key: token}
{{- end }}

{{- define "ckptd.volumes" -}}
{{- with .Values.tls.secret }}
- {name: tls, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- range .Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "ckptd.volumeMounts" -}}
{{- if .Values.tls.secret }}
- {name: tls, mountPath: /run/ckptd-tls, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}
