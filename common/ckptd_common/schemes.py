"""The kinds of remote store, by the scheme of their URLs. Any other store is a folder."""

import os
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    """What the client and the commands must know of a kind of store. `ckptd_service.stores` has the rest."""

    name: str
    other_spellings: tuple[str, ...]
    # How its URLs are written.
    form: str
    # Its SDK's variables: what they begin with, and those that hold an endpoint, a file's path or a secret.
    variable_prefixes: tuple[str, ...]
    endpoint_variables: tuple[str, ...]
    path_variables: tuple[str, ...]
    secret_variables: tuple[str, ...]

    @property
    def endpoint(self) -> str:
        """What tells the one that this process is set to use from others. It is nothing for the vendor's own."""
        found = next(filter(None, map(os.environ.get, self.endpoint_variables)), "")
        return re.sub(r"(?i)(AccountKey|SharedAccessSignature)=[^;]*", "", found)


S3 = Scheme(
    name="s3",
    other_spellings=("s3a",),
    form="s3://bucket/prefix",
    variable_prefixes=("AWS_", "CKPTD_S3_"),
    endpoint_variables=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    path_variables=("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
    secret_variables=("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)
GCS = Scheme(
    name="gs",
    other_spellings=("gcs",),
    form="gs://bucket/prefix",
    variable_prefixes=("GOOGLE_", "CLOUDSDK_", "GCE_METADATA_"),
    endpoint_variables=("STORAGE_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE"),
    path_variables=("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG", "REQUESTS_CA_BUNDLE"),
    secret_variables=(),
)
AZURE = Scheme(
    name="az",
    other_spellings=("azure", "abfs", "abfss", "wasb", "wasbs"),
    form="az://container/prefix",
    variable_prefixes=("AZURE_", "IDENTITY_", "MSI_"),
    endpoint_variables=tuple(
        f"AZURE_STORAGE_{name}" for name in ("CONNECTION_STRING", "SERVICE_ENDPOINT", "ACCOUNT", "ACCOUNT_NAME")
    ),
    path_variables=("AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_CONFIG_DIR"),
    secret_variables=(
        *("AZURE_STORAGE_KEY", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"),
        *("AZURE_CLIENT_SECRET", "AZURE_CLIENT_CERTIFICATE_PASSWORD", "AZURE_PASSWORD"),
        *("IDENTITY_HEADER", "MSI_SECRET"),
    ),
)

ALL = (S3, GCS, AZURE)
FORMS = f"{S3.form}, {GCS.form} or {AZURE.form}"


def named(spelling: str) -> Scheme | None:
    return next((scheme for scheme in ALL if spelling.lower() in (scheme.name, *scheme.other_spellings)), None)


def of(url: str) -> Scheme | None:
    """`url` is as `store_names.store_url` returns it. A folder has no scheme."""
    return None if url.startswith("/") else named(url.partition("://")[0])
