#!/usr/bin/env bash
# Regenerates the gRPC code. These old tools are deliberate: their output loads on protobuf 4.21
# and every later version, so ckptd forces no protobuf version on a trainer.
set -euo pipefail
cd "$(dirname "$0")"
tools=../.tools/protoc
if [ ! -x "$tools/bin/protoc-gen-mypy" ]; then
  "${PYTHON:-python3}" -m venv "$tools"
  "$tools/bin/pip" install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
fi
PATH="$tools/bin:$PATH" python -m grpc_tools.protoc -I . \
  --python_out=. --grpc_python_out=. --mypy_out=. --mypy_grpc_out=. ckptd_proto/v1/*.proto
