# The sidecar alone. It handles bytes, so the image has no PyTorch.
# The base needs Python 3.11 or later as python3, with its venv module.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY client /src/client
COPY proto /src/proto
COPY common /src/common
COPY service /src/service
RUN python3 -m venv /opt/ckptd \
    && /opt/ckptd/bin/pip install --no-cache-dir --constraint /src/constraints.txt '/src[gcs,azure]' \
    && /opt/ckptd/bin/pip uninstall --yes pip setuptools \
    && find /opt/ckptd/lib/*/site-packages/numpy -type d -name tests -prune -exec rm -r {} +

FROM ${BASE_IMAGE}
COPY --from=build /opt/ckptd /opt/ckptd
# Mount a memory volume at /run/ckptd, and give trainers its folder `buffer`.
ENV PATH=/opt/ckptd/bin:/usr/local/bin:/usr/bin:/bin \
    CKPTD_BUFFER_DIR=/run/ckptd/buffer \
    CKPTD_LISTEN=unix:/run/ckptd/buffer/grpc.sock \
    CKPTD_ADDRESS=unix:/run/ckptd/buffer/grpc.sock
RUN install -d -o 8477 -g 8477 /run/ckptd
USER 8477:8477
EXPOSE 8477
HEALTHCHECK --timeout=15s --start-period=15s CMD ["ckptd", "status"]
# No shell in between, so that SIGTERM starts the drain.
ENTRYPOINT ["ckptd"]
CMD ["serve"]
