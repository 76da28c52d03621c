# A sidecar and MinIO on one machine, for trainers on the host. docs/deploy.md has the steps.
name: ckptd

services:
  ckptd:
    build: ..
    depends_on:
      minio: {condition: service_healthy}
    environment:
      CKPTD_STORE: s3://checkpoints/runs
      CKPTD_BUFFER_SIZE: 4Gi
      CKPTD_LISTEN: unix:/run/ckptd/buffer/grpc.sock,0.0.0.0:8478
      CKPTD_HTTP: 0.0.0.0:8477
      CKPTD_TOKEN: ${CKPTD_TOKEN:?set it to a secret, such as openssl rand -hex 32 prints}
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_ACCESS_KEY_ID: ckptd
      AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?set it to a secret of 8 characters or more, and keep it}
    ports:
      - 127.0.0.1:8477:8477
      - 127.0.0.1:8478:8478
    tmpfs:
      - /run/ckptd:size=5g,uid=8477,gid=8477
    mem_limit: 5g
    read_only: true
    stop_grace_period: 330s
    restart: on-failure

  minio:
    image: ${MINIO_IMAGE:-minio/minio:RELEASE.2025-09-07T16-13-09Z}
    entrypoint: [sh, -c, "mkdir -p /data/checkpoints && exec minio server /data"]
    environment:
      MINIO_ROOT_USER: ckptd
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD:?}
      MINIO_UPDATE: "off"
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      retries: 30
    ports:
      - 127.0.0.1:9000:9000
    volumes:
      - store:/data
    restart: on-failure

volumes:
  store:
