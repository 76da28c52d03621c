"""Which Azure storage account a store is in, and the credentials for it."""

import logging
import os
import re
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qs, urlsplit

from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobServiceClient

from ckptd_common.cloud_urls import Location, azure_host
from ckptd_common.spelling import unquoted

from .signing_in import OneAtATime

_RENEW_SECONDS = 300

# It warns at length of each place where it finds no credentials. One error says that.
logging.getLogger("azure").setLevel(logging.ERROR)


def _variable(*names: str) -> str:
    return next(filter(None, (unquoted(os.environ.get(f"AZURE_STORAGE_{name}", "")) for name in names)), "")


class _Identity:
    """Azure's usual chain. One thread asks it for a token, as that may start the `az` program."""

    def __init__(self) -> None:
        self._chain = DefaultAzureCredential()
        self._asking = OneAtATime()
        self._token = AccessToken("", 0)

    def get_token(self, *scopes: str, **options: Any) -> AccessToken:
        def current() -> AccessToken:
            # Options come with a server's challenge to the token that it was sent.
            is_challenged = options.get("tenant_id") or options.get("claims")
            if is_challenged or self._token.expires_on < time.time() + _RENEW_SECONDS:
                self._token = self._chain.get_token(*scopes, **options)
            return self._token

        return self._asking.run(current)


@dataclass(frozen=True)
class Account:
    name: str
    endpoint: str
    key: str = field(default="", repr=False)
    sas: str = field(default="", repr=False)
    # The account that the variables are for, if that is another.
    in_variables: str = ""

    def credential(self) -> Any:
        if self.key:
            return AzureNamedKeyCredential(self.name, self.key)
        return AzureSasCredential(self.sas) if self.sas else _Identity()

    @property
    def sas_expiry(self) -> str:
        """As the token has it, if one is used and says so."""
        return "" if self.key else parse_qs(self.sas).get("se", [""])[0]


def _from_connection_string(text: str) -> Account:
    try:
        client = BlobServiceClient.from_connection_string(text)
    except ValueError:
        raise ValueError(
            "AZURE_STORAGE_CONNECTION_STRING is malformed or cut short. Copy all of it, "
            "and put it in quotes, as a shell ends a command at its first semicolon."
        ) from None
    endpoint, _, sas = client.url.partition("?")
    return Account(client.account_name or "", endpoint, getattr(client.credential, "account_key", ""), sas)


def _from_variables(name_in_url: str) -> Account:
    if text := _variable("CONNECTION_STRING"):
        return _from_connection_string(text)
    name, endpoint = _variable("ACCOUNT", "ACCOUNT_NAME").lower(), _variable("SERVICE_ENDPOINT")
    if endpoint and not re.fullmatch(r"(?i)https?://[^?\s]+", endpoint):
        raise ValueError(
            "AZURE_STORAGE_SERVICE_ENDPOINT must be the account's address alone, beginning with https://. "
            "A SAS token goes in AZURE_STORAGE_SAS_TOKEN."
        )
    if ";" in (key := _variable("KEY", "ACCOUNT_KEY")) or "&" in key:
        raise ValueError(
            "AZURE_STORAGE_KEY holds no key. Use AZURE_STORAGE_CONNECTION_STRING or AZURE_STORAGE_SAS_TOKEN for that."
        )
    if name and not (name.isalnum() and name.isascii()):
        raise ValueError("AZURE_STORAGE_ACCOUNT must be the account's name alone, such as mystorage.")
    name = name or (endpoint and BlobServiceClient(endpoint).account_name) or name_in_url.partition(".")[0]
    sas = _variable("SAS_TOKEN")
    # The portal offers it alone, behind a question mark, and as a whole address.
    sas = urlsplit(sas).query if "?" in sas else sas
    if sas and "sig" not in parse_qs(sas):
        raise ValueError(
            "AZURE_STORAGE_SAS_TOKEN has no signature. Copy all of it, "
            "and put it in quotes, as a shell ends a command at its first ampersand."
        )
    host = azure_host(name_in_url if name_in_url.partition(".")[0] == name else name)
    return Account(name, endpoint or (name and f"https://{host}"), key, sas)


def account_of(at: Location) -> Account:
    """The variables' key or token is never sent to another account than theirs."""
    found, name = _from_variables(at.account), at.account.partition(".")[0]
    if name not in ("", found.name):
        return Account(name, f"https://{azure_host(at.account)}", in_variables=found.name)
    if not found.endpoint:
        raise ValueError(
            f"the store az://{at.bucket} names no storage account. Write az://{at.bucket}@ACCOUNT/..., "
            "or set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING."
        )
    if not (found.key or found.sas or found.endpoint.lower().startswith("https://")):
        raise ValueError(f"{found.endpoint} has no TLS, so it needs AZURE_STORAGE_KEY or AZURE_STORAGE_SAS_TOKEN.")
    return found
