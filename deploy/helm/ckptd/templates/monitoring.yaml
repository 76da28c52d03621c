{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "ckptd.texts" .Values.podMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "ckptd.selector" (list . "sidecar") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      authorization:
        credentials: {name: {{ quote .Values.tokenSecret }}, key: read-token}
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
        serverName: {{ include "ckptd.serverName" $ }}
      {{- end }}
      # Alerts then name the node, and not a pod's address.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ include "ckptd.texts" .Values.alerts.labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
