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
  # One rank's crash restarts the trainer in every pod, and each restart counts.
  backoffLimit: 100
  template:
    metadata:
      labels: {app.kubernetes.io/name: train}
    spec:
      subdomain: train
      # A trainer that crashes is restarted in the same pod, and resumes from the sidecar's memory.
      restartPolicy: OnFailure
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
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=auto
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - train.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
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
