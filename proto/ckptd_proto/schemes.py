"""The kinds of remote store, by the scheme of their URLs. Any other store is a folder."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Scheme:
    """What the client and the commands must know of a kind of store. `ckptd_service.stores` has the rest."""

    name: str
    other_spellings: tuple[str, ...]
    # How its URLs are written.
    form: str
    # Its SDK's variables: what all begin with, and those that hold an endpoint, a file's path or a secret.
    variable_prefix: str
    endpoint_variables: tuple[str, ...]
    path_variables: tuple[str, ...]
    secret_variables: tuple[str, ...]

    @property
    def endpoint(self) -> str:
        """The one that this process is set to use, or nothing for the vendor's own."""
        return next(filter(None, map(os.environ.get, self.endpoint_variables)), "")


S3 = Scheme(
    name="s3",
    other_spellings=("s3a",),
    form="s3://bucket/prefix",
    variable_prefix="AWS_",
    endpoint_variables=("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    path_variables=("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
    secret_variables=("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
)

ALL = (S3,)
FORMS = " or ".join(scheme.form for scheme in ALL)


def named(spelling: str) -> Scheme | None:
    return next((scheme for scheme in ALL if spelling.lower() in (scheme.name, *scheme.other_spellings)), None)


def of(url: str) -> Scheme | None:
    """`url` is as `places.store_url` returns it. A folder has no scheme."""
    return None if url.startswith("/") else named(url.partition("://")[0])
