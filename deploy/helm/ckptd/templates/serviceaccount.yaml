{{- if not .Values.serviceAccount.name -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  annotations: {{ include "ckptd.texts" .Values.serviceAccount.annotations }}
{{- end }}
