# Gives the Job a spill folder on the node's disk. kustomization.yaml turns it on.
- op: add
  path: /spec/template/spec/volumes/-
  # Or an ephemeral volume of a local SSD's storage class. The pod is evicted above the limit, so keep that higher.
  value: {name: spill, emptyDir: {sizeLimit: 101Gi}}
- op: add
  path: /spec/template/spec/initContainers/0/args/-
  value: --spill-size=100Gi
- op: add
  path: /spec/template/spec/initContainers/0/args/-
  value: --spill-dir=/var/lib/ckptd/spill
- op: add
  path: /spec/template/spec/initContainers/0/volumeMounts/-
  value: {name: spill, mountPath: /var/lib/ckptd}
# At the same path, so that the trainer writes its shards there itself.
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: spill, mountPath: /var/lib/ckptd/spill, subPath: spill}
