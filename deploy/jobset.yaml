# A training job on two nodes that uses each node's ckptd, from the Helm chart. docs/deploy.md has the steps.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  failurePolicy:
    # When any pod fails or is evicted, all are replaced. The checkpoints stay in the nodes' memory.
    maxRestarts: 20
    # The old pods go first, so that the new ones see their last save.
    restartStrategy: BlockingRecreate
  network:
    enableDNSHostnames: true
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          # Keep these two and --nnodes alike.
          completions: 2
          parallelism: 2
          backoffLimit: 0
          template:
            metadata:
              # Cluster Autoscaler would evict the sidecar along with the trainer, and not wait for its flush.
              annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
            spec:
              restartPolicy: Never
              # For a last save. The flush goes on without the pod.
              terminationGracePeriodSeconds: 60
              # As in the chart's values. On a node with no sidecar the pod would never start.
              nodeSelector: {nvidia.com/gpu.present: "true"}
              securityContext:
                runAsNonRoot: true
                # Any uid will do.
                runAsUser: 1000
                # The chart's `group`. It lets the trainer open the socket and the buffer.
                supplementalGroups: [8477]
                seccompProfile: {type: RuntimeDefault}
              volumes:
                # The chart's `hostPath`.
                - name: ckptd
                  hostPath: {path: /dev/shm/ckptd, type: Directory}
                - name: shm
                  emptyDir: {medium: Memory, sizeLimit: 4Gi}
              initContainers:
                # On a new node, the sidecar may still be starting.
                - name: wait-for-ckptd
                  image: my-trainer
                  command: [sh, -c, "for try in `seq 150`; do ckptd status && exit; sleep 2; done; exit 1"]
                  env: &variables
                    - name: CKPTD_ADDRESS
                      value: unix:/run/ckptd/buffer/grpc.sock
                    - name: CKPTD_TOKEN
                      valueFrom:
                        secretKeyRef: {name: ckptd, key: token}
                    # torch's caches need these if the image has no user with this uid.
                    - {name: USER, value: trainer}
                    - {name: HOME, value: /tmp}
                  volumeMounts:
                    - {name: ckptd, mountPath: /run/ckptd/buffer}
              containers:
                - name: trainer
                  image: my-trainer
                  command:
                    - sh
                    - -c
                    - >-
                      exec torchrun --nnodes=2 --nproc-per-node=auto --node-rank="$JOB_COMPLETION_INDEX"
                      --master-addr=train-node-0-0.train train.py
                  env: *variables
                  resources:
                    requests: {cpu: "16", memory: 64Gi}
                    limits: {nvidia.com/gpu: 8}
                  volumeMounts:
                    - {name: ckptd, mountPath: /run/ckptd/buffer}
                    - {name: shm, mountPath: /dev/shm}
