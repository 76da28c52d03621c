"""Importing this keeps the tests from a real account, a proxy and any metadata service."""

import os
import sys
from pathlib import Path

_SETTINGS = ("CKPTD_", "AWS_", "AZURE_", "IDENTITY_", "MSI_", "GOOGLE_", "GCE_", "CLOUDSDK_", "API_ENDPOINT_OVERRIDE")

for name in list(os.environ):
    if name.startswith(_SETTINGS) and not name.startswith("CKPTD_TEST_"):
        del os.environ[name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "CLOUDSDK_CONFIG": os.devnull,
    # Of Azure's chain, only the part that reads variables.
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "AZURE_POD_IDENTITY_AUTHORITY_HOST": "http://127.0.0.1:9",
    "NO_PROXY": "127.0.0.1,localhost",
    "no_proxy": "127.0.0.1,localhost",
    # Only pauses between tries are shortened. A shorter deadline would make tests depend on the machine's speed.
    # Most tests move too little for a worker, which takes half a second to start.
    "CKPTD_WAITS": "tick=50ms,first_retry=25ms,longest_retry=200ms,redial=50ms,commits=200ms,probe=1s,warm_up=1h"
    ",requests=500ms",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DS_ACCELERATOR": "cpu",
    # DeepSpeed looks for ninja there.
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    # Sums round differently on another number of threads, and tests compare processes bit for bit.
    "OMP_NUM_THREADS": "1",
}
