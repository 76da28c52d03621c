# A sidecar and an S3 server on one machine, for trainers on the host. docs/deploy.md has the steps.
name: ckptd

services:
  ckptd:
    build: ..
    depends_on:
      s3: {condition: service_healthy}
    environment:
      CKPTD_STORE: s3://checkpoints/runs
      CKPTD_BUFFER_SIZE: 4Gi
      CKPTD_LISTEN: unix:/run/ckptd/buffer/grpc.sock,0.0.0.0:8478
      CKPTD_HTTP: 0.0.0.0:8477
      CKPTD_TOKEN: ${CKPTD_TOKEN:?set it to a secret, such as openssl rand -hex 32 prints}
      AWS_ENDPOINT_URL: http://s3:8333
      AWS_ACCESS_KEY_ID: ckptd
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it to a secret. If you have runs in MinIO, see docs/deploy.md first}
    ports:
      - 127.0.0.1:8477:8477
      - 127.0.0.1:8478:8478
    tmpfs:
      - /run/ckptd:size=5g,uid=8477,gid=8477
    mem_limit: 5g
    read_only: true
    stop_grace_period: 330s
    restart: on-failure

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 port asks for a key, so the others stay inside the container.
    command:
      - server
      - -s3
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -volume.max=0
      - -master.volumePreallocate=false
      - -master.telemetry=false
    environment:
      AWS_ACCESS_KEY_ID: ckptd
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?}
    healthcheck:
      # It also makes the bucket, and has each write to it synced to disk.
      test:
        - CMD-SHELL
        - >-
          wget -q -O /dev/null http://127.0.0.1:8333/healthz &&
          (echo s3.bucket.list | weed shell -master=127.0.0.1:9333 | grep -q checkpoints ||
          printf '%s\n' 'fs.configure -locationPrefix=/buckets/ -fsync -apply' 's3.bucket.create -name checkpoints' |
          weed shell -master=127.0.0.1:9333)
      interval: 5s
      retries: 30
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - s3:/data
    restart: on-failure

volumes:
  s3:
