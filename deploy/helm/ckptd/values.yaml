# docs/deploy.md has the steps.

image:
  # Build it from the project's Dockerfile, and push it.
  repository: ckptd
  # A tag or a digest. If empty, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Required: s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, or a folder in one of `volumeMounts`.
store: ""
# A Secret whose keys are the store's variables, such as AWS_ACCESS_KEY_ID. Leave it empty if the service account has the role.
storeSecret: ""
# More variables, for the sidecars and the dashboard: {AWS_REGION: eu-west-1, CKPTD_MAX_BANDWIDTH: 10Gbit/s}.
env: {}

# A Secret with the keys `token`, for trainers, and `read-token`, for Prometheus and people who only look.
tokenSecret: ckptd

# Best a little over twice what all jobs on one node save, in Mi, Gi or Ti.
bufferSize: 16Gi
# For the sidecar itself. The pod's memory is the sum of the two. More allows more workers, for a fast link.
extraMemory: 1Gi
# Requested, with no limit, as that would slow flushes.
cpu: "2"

# The node's folder for the buffer and the socket. Trainers mount it. It should be in memory.
hostPath: /dev/shm/ckptd
# A folder on each node's own disk, for saves that the buffer has no room for. Without one they wait for the store.
spill:
  # Such as /mnt/nvme/ckptd. Trainers should mount it at /var/lib/ckptd/spill, or they stream to it.
  hostPath: ""
  # In Mi, Gi or Ti. If empty, half of that disk.
  size: ""
# Trainers list it in `supplementalGroups`.
group: 8477

# Other nodes' sidecars reach `peers` and `bulk` on the node's own address, so that a new pod has the old one's.
ports:
  http: 8477
  peers: 8479
  bulk: 8480
# For a network plug-in that has no host ports. `http` is then on the node too.
hostNetwork: false

# How long a sidecar that is told to stop waits for the store.
drainSeconds: 300

tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager writes it. It serves all three ports.
  secret: ""
  # A name in that certificate.
  serverName: ""

# Choose the nodes that train, as each sidecar takes its memory from the node whether or not a job is there.
nodeSelector: {}
affinity: {}
# The usual taints of GPU and spot nodes. If yours have others, list those.
# Name each NoSchedule taint: Karpenter removes a node without stopping a pod that tolerates them all.
tolerations:
  - {operator: Exists, key: nvidia.com/gpu}
  - {operator: Exists, key: amd.com/gpu}
  - {operator: Exists, key: sku}
  - {operator: Exists, key: kubernetes.azure.com/scalesetpriority}
  - {operator: Exists, key: cloud.google.com/gke-spot}
  - {operator: Exists, key: cloud.google.com/gke-preemptible}
  - {operator: Exists, key: cloud.google.com/gke-queued}
  - {operator: Exists, effect: NoExecute}
# Give it a higher priority than the trainers, so that it is not evicted before them.
priorityClassName: ""
updateStrategy:
  type: RollingUpdate
  rollingUpdate:
    maxUnavailable: 10%

serviceAccount:
  # An existing one. If empty, the chart makes one with the release's name.
  name: ""
  annotations: {}
podLabels: {}
podAnnotations: {}
# For a store in a shared folder, or a key file. The sidecars and the dashboard both get them.
volumes: []
volumeMounts: []

# One dashboard for all runs of the store. Each sidecar serves its own in any case.
dashboard:
  enabled: false
  # If false it gets only the read-only token, so nobody can tag, mark or roll back there.
  allowChanges: true
  memory: 1Gi
  nodeSelector: {}
  tolerations: []

# These two need the Prometheus Operator. It usually selects by a label, such as {release: prometheus}.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
