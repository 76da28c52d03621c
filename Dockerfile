# The sidecar alone. It handles bytes, so the image has no PyTorch.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY client /src/client
COPY proto /src/proto
COPY service /src/service
RUN python3 -m venv /opt/ckptd \
    && /opt/ckptd/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM ${BASE_IMAGE}
COPY --from=build /opt/ckptd /opt/ckptd
# Mount a memory volume at /run/ckptd, in the trainer's container too.
ENV PATH=/opt/ckptd/bin:$PATH \
    CKPTD_BUFFER_DIR=/run/ckptd/buffer \
    CKPTD_LISTEN=unix:/run/ckptd/grpc.sock \
    CKPTD_ADDRESS=unix:/run/ckptd/grpc.sock
RUN install -d -o 1000 -g 1000 /run/ckptd
USER 1000:1000
HEALTHCHECK CMD ["ckptd", "status"]
ENTRYPOINT ["ckptd"]
CMD ["serve"]
