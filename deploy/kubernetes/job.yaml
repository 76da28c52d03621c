# A training job on two nodes, with ckptd as a native sidecar (Kubernetes 1.29 or later).
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # Keep these two and --nnodes alike.
  completions: 2
  parallelism: 2
  # For each pod, so that it holds for any number of nodes. A pod that runs out of these fails the Job.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  # A new pod starts only once the old one's sidecar has flushed, or it could restore an older checkpoint.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      # A preemption or an eviction does not count.
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    metadata:
      labels: {app.kubernetes.io/name: train}
    spec:
      subdomain: train
      restartPolicy: Never
      # The trainer has the first 30 s for its last save. The sidecar's SIGTERM comes only after it has exited.
      terminationGracePeriodSeconds: 340
      securityContext:
        runAsNonRoot: true
        # The sidecar's --group. It lets the trainer, under whatever uid, open the socket and the slots.
        supplementalGroups: [8477]
        seccompProfile: {type: RuntimeDefault}
      volumes:
        # Not /dev/shm, which the DataLoader workers fill.
        - name: ckptd
          emptyDir: {medium: Memory, sizeLimit: 9Gi}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
      initContainers:
        - name: ckptd
          image: ckptd
          restartPolicy: Always
          args:
            - serve
            - --buffer-dir=/run/ckptd/buffer
            # Over twice what one node's ranks save. Change sizeLimit and the memory limit with it.
            - --buffer-size=8Gi
            - --listen=unix:/run/ckptd/buffer/grpc.sock
            - --http=0.0.0.0:8477
            - --advertise=:8479
            - --bulk-port=8480
            - --group=8477
            - --drain-timeout=300s
          env:
            - name: CKPTD_TOKEN
              valueFrom:
                secretKeyRef: {name: ckptd, key: token}
            - name: CKPTD_READ_TOKEN
              valueFrom:
                secretKeyRef: {name: ckptd, key: read-token, optional: true}
          envFrom:
            - configMapRef: {name: ckptd}
            # AWS_ACCESS_KEY_ID and the like, unless the pod's service account has the role.
            - secretRef: {name: ckptd-store, optional: true}
          ports:
            - {name: ckptd, containerPort: 8477}
            - {name: ckptd-peers, containerPort: 8479}
            - {name: ckptd-bulk, containerPort: 8480}
          # The trainer starts once this has passed.
          startupProbe:
            httpGet: {path: /readyz, port: 8477}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: 8477}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 8477}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            # The buffer's pages are charged to the sidecar, which allocates them. A CPU limit would slow flushes.
            requests: {cpu: "2", memory: 9Gi}
            limits: {memory: 9Gi}
          securityContext:
            runAsUser: 8477
            runAsGroup: 8477
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ckptd, mountPath: /run/ckptd}
      containers:
        - name: trainer
          image: trainer
          # A trainer that crashes starts again in the same pod, and resumes from the sidecar's memory.
          # It is a loop, as a limit for each pod rules out `restartPolicy: OnFailure`.
          command:
            - sh
            - -c
            - |
              trap 'kill -TERM $!; wait $!; exit $?' TERM
              for try in `seq 10`; do
                torchrun --nnodes=2 --nproc-per-node=auto --node-rank="$JOB_COMPLETION_INDEX" \
                  --master-addr=train-0.train train.py &
                wait $! && exit
              done
              exit 1
          env:
            - name: CKPTD_ADDRESS
              value: unix:/run/ckptd/buffer/grpc.sock
            - name: CKPTD_TOKEN
              valueFrom:
                secretKeyRef: {name: ckptd, key: token}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Only this folder, so that the trainer can't put another in its place.
            - {name: ckptd, mountPath: /run/ckptd/buffer, subPath: buffer}
            - {name: shm, mountPath: /dev/shm}
