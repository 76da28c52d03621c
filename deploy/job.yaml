# A one-node training job with ckptd as a native sidecar (Kubernetes 1.29 or later).
# Replace the two images and the store. S3 credentials come from boto3's usual chain.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    spec:
      # A trainer that crashes is restarted in the same pod, and resumes from the sidecar's memory.
      restartPolicy: OnFailure
      # Shared by the trainer's last save and the sidecar's drain.
      terminationGracePeriodSeconds: 330
      securityContext:
        # The socket and the slots are private to one user, so both containers run as it.
        runAsUser: 1000
        runAsGroup: 1000
      volumes:
        - name: ckptd
          emptyDir:
            medium: Memory
            sizeLimit: 17Gi
      initContainers:
        - name: ckptd
          image: ckptd:0.1.0
          restartPolicy: Always
          args:
            - serve
            - --store=s3://my-bucket/runs
            - --buffer-dir=/run/ckptd/buffer
            - --buffer-size=16Gi
            - --listen=unix:/run/ckptd/grpc.sock
          startupProbe:
            exec:
              command: [ckptd, status, --address=unix:/run/ckptd/grpc.sock]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 30
          resources:
            # The buffer's pages are charged to the sidecar, which allocates them.
            requests: {cpu: "1", memory: 17Gi}
            limits: {memory: 17Gi}
          volumeMounts:
            - {name: ckptd, mountPath: /run/ckptd}
      containers:
        - name: trainer
          image: my-trainer:latest
          command: [torchrun, --standalone, --nproc-per-node=auto, train.py]
          env:
            - {name: CKPTD_ADDRESS, value: "unix:/run/ckptd/grpc.sock"}
          volumeMounts:
            - {name: ckptd, mountPath: /run/ckptd}
