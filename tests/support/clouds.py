"""Emulators of Google Cloud Storage and Azure Blob Storage, on loopback. `s3.Proxy` can stand in front of them."""

import base64
import json
import os
import secrets
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from pathlib import Path

import httpx

from .processes import eventually, free_port, is_listening, need

ACCOUNT, KEY = "madeup", base64.b64encode(b"a made-up key, for tests alone").decode()


class _Emulator:
    def _start(self, *command, env=None):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=os.environ | (env or {}), cwd="/", **quiet)
        eventually(lambda: is_listening(self.process.pid, self.port))
        self.env = self.env_at(f"http://127.0.0.1:{self.port}")

    def store(self):
        """In a new bucket."""
        return f"{self.scheme}://{self.bucket()}/some/prefix"

    def close(self):
        self.process.kill()
        self.process.wait()


class Gcs(_Emulator):
    scheme = "gs"

    def __init__(self):
        self.port = free_port()
        self._start(sys.executable, Path(__file__).with_name("gcs_emulator.py"), str(self.port))

    def env_at(self, address):
        return {"STORAGE_EMULATOR_HOST": address}

    def error(self, status, code):
        return [], json.dumps({"error": {"code": status, "message": "injected", "errors": [{"reason": code}]}}).encode()

    def bucket(self):
        name, buckets = f"test-{secrets.token_hex(4)}", f"http://127.0.0.1:{self.port}/storage/v1/b"
        httpx.post(buckets, json={"name": name}).raise_for_status()
        httpx.patch(
            f"{buckets}/{name}", json={"softDeletePolicy": {"retentionDurationSeconds": "0"}}
        ).raise_for_status()
        return name


class Azurite(_Emulator):
    scheme = "az"

    def __init__(self):
        self.port = free_port()
        flags = ["--silent", "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        flags += ["--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        self._start(need("azurite-blob"), *flags, env={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"})

    def env_at(self, address):
        text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={address}/{ACCOUNT};"
        return {"AZURE_STORAGE_CONNECTION_STRING": text}

    def error(self, status, code):
        return [("x-ms-error-code", code)], f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()

    def bucket(self):
        from azure.storage.blob import BlobServiceClient

        with BlobServiceClient.from_connection_string(*self.env.values()) as account:
            return account.create_container(f"test-{secrets.token_hex(4)}").container_name

    def sas(self, container, permission="rwdl", days=1):
        from azure.storage.blob import generate_container_sas

        expiry = datetime.now(timezone.utc) + timedelta(days=days)
        return generate_container_sas(ACCOUNT, container, KEY, permission=permission, expiry=expiry)
