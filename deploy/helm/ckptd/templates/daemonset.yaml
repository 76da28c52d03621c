{{- $buffer := include "ckptd.mebibytes" (list "bufferSize" .Values.bufferSize) }}
{{- $extra := include "ckptd.mebibytes" (list "extraMemory" .Values.extraMemory) }}
{{- if lt (int $extra) 300 }}
{{- fail "extraMemory: the sidecar needs 300Mi or more beside its buffer." }}
{{- end }}
{{- if lt (values .Values.ports | toStrings | uniq | len) 3 }}
{{- fail "ports: http, peers and bulk must all differ." }}
{{- end }}
{{- if or (.Capabilities.APIVersions.Has "karpenter.sh/v1") (.Capabilities.APIVersions.Has "karpenter.sh/v1beta1") }}
{{- range .Values.tolerations }}
{{- if and (has (default "" .key) (list "" "karpenter.sh/disrupted" "karpenter.sh/disruption")) (has (default "" .effect) (list "" "NoSchedule")) }}
{{- fail "tolerations: one covers Karpenter's own taint, so it would remove nodes before their sidecars have flushed. Give each toleration the key of one of your nodes' taints." }}
{{- end }}
{{- end }}
{{- end }}
{{- if has (clean .Values.hostPath) (list "/dev/shm" "/run" "/tmp" "/mnt" "/") }}
{{- fail "hostPath: name a folder of its own, such as /dev/shm/ckptd, as the sidecar makes it private." }}
{{- end }}
{{- $spill := .Values.spill }}
{{- if and $spill.hostPath (has (dir (clean $spill.hostPath)) (list "/" "/mnt" "/var" "/dev")) }}
{{- fail "spill.hostPath: name a folder of its own on the disk, such as /mnt/nvme/ckptd, as the sidecar makes it private." }}
{{- end }}
{{- if and $spill.size (not $spill.hostPath) }}
{{- fail "spill.size: name the folder too, as in --set spill.hostPath=/mnt/nvme/ckptd." }}
{{- end }}
{{- $folders := empty $spill.hostPath | ternary "/run/ckptd/buffer" "/run/ckptd/buffer /var/lib/ckptd/spill" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ quote .Release.Name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "ckptd.selector" (list . "sidecar") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "ckptd.selector" (list . "sidecar") | nindent 6 }}
  {{- if eq .Values.updateStrategy.type "OnDelete" }}
  updateStrategy: {type: OnDelete}
  {{- else }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  {{- end }}
  template:
    metadata:
      labels: {{ include "ckptd.podLabels" (list . "sidecar") }}
      # Cluster Autoscaler then sends SIGTERM before it removes a node, but does not wait. See docs/deploy.md.
      {{- $evict := dict "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "true" }}
      annotations: {{ merge (deepCopy .Values.podAnnotations) $evict | include "ckptd.texts" }}
    spec:
      {{- include "ckptd.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 10 }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      nodeSelector: {{ merge (deepCopy .Values.nodeSelector) (dict "kubernetes.io/os" "linux") | include "ckptd.texts" }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      volumes:
        - name: buffer
          hostPath: {path: {{ quote .Values.hostPath }}, type: DirectoryOrCreate}
        {{- with $spill.hostPath }}
        - name: spill
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        {{- include "ckptd.volumes" . | nindent 8 }}
      initContainers:
        # The kubelet makes the folders for root.
        - name: own-the-folder
          image: {{ include "ckptd.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sh, -c, "chown 8477:{{ int64 .Values.group }} {{ $folders }} && chmod 750 {{ $folders }}"]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: buffer, mountPath: /run/ckptd/buffer}
            {{- if $spill.hostPath }}
            - {name: spill, mountPath: /var/lib/ckptd/spill}
            {{- end }}
      containers:
        - name: ckptd
          {{- include "ckptd.container" . | nindent 10 }}
          args:
            - serve
            - --buffer-dir=/run/ckptd/buffer
            - --buffer-size={{ $buffer }}Mi
            {{- if $spill.hostPath }}
            - --spill-dir=/var/lib/ckptd/spill
            {{- end }}
            {{- with $spill.size }}
            - --spill-size={{ include "ckptd.mebibytes" (list "spill.size" .) }}Mi
            {{- end }}
            - --listen=unix:/run/ckptd/buffer/grpc.sock
            - --group={{ int64 .Values.group }}
            - --http=0.0.0.0:{{ .Values.ports.http }}
            - --node-name=$(NODE_NAME)
            - --advertise=[$(NODE_IP)]:{{ .Values.ports.peers }}
            - --bulk-port={{ .Values.ports.bulk }}
            - --drain-timeout={{ .Values.drainSeconds }}s
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: NODE_IP
              valueFrom:
                fieldRef: {fieldPath: status.hostIP}
            {{- include "ckptd.fullToken" . | nindent 12 }}
            {{- include "ckptd.env" . | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ .Values.ports.http }}}
            - {name: peers, containerPort: {{ .Values.ports.peers }}, hostPort: {{ .Values.ports.peers }}}
            - {name: bulk, containerPort: {{ .Values.ports.bulk }}, hostPort: {{ .Values.ports.bulk }}}
          resources:
            # The buffer's pages are charged to the sidecar, which allocates them.
            requests: {cpu: {{ quote .Values.cpu }}, memory: {{ add $buffer $extra }}Mi}
            limits: {memory: {{ add $buffer $extra }}Mi}
          volumeMounts:
            - {name: buffer, mountPath: /run/ckptd/buffer}
            {{- if $spill.hostPath }}
            - {name: spill, mountPath: /var/lib/ckptd/spill}
            {{- end }}
            {{- include "ckptd.volumeMounts" . | nindent 12 }}
