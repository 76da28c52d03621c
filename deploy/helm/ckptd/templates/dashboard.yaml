{{- if .Values.dashboard.enabled -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "ckptd.selector" (list . "dashboard") | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "ckptd.selector" (list . "dashboard") | nindent 6 }}
  template:
    metadata:
      labels: {{ include "ckptd.podLabels" (list . "dashboard") }}
      annotations: {{ include "ckptd.texts" .Values.podAnnotations }}
    spec:
      {{- include "ckptd.pod" . | nindent 6 }}
      nodeSelector: {{ include "ckptd.texts" .Values.dashboard.nodeSelector }}
      tolerations: {{ toJson .Values.dashboard.tolerations }}
      volumes: {{ include "ckptd.volumes" . | nindent 8 | fromYamlArray | toJson }}
      containers:
        - name: ckptd
          {{- include "ckptd.container" . | nindent 10 }}
          args: [dashboard, "--http=0.0.0.0:{{ .Values.ports.http }}"]
          env:
            {{- if .Values.dashboard.allowChanges }}
            {{- include "ckptd.fullToken" . | nindent 12 }}
            {{- end }}
            {{- include "ckptd.env" . | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ .Values.ports.http }}}
          resources:
            requests: {cpu: 100m, memory: {{ quote .Values.dashboard.memory }}}
            limits: {memory: {{ quote .Values.dashboard.memory }}}
          volumeMounts: {{ include "ckptd.volumeMounts" . | nindent 12 | fromYamlArray | toJson }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "ckptd.selector" (list . "dashboard") | nindent 4 }}
spec:
  selector: {{- include "ckptd.selector" (list . "dashboard") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.ports.http }}, targetPort: http}
{{- end }}
