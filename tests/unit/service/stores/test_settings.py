"""The stores' variables as people type them."""

import os

import pytest

from ckptd_common.cloud_urls import Location
from ckptd_proto import places
from ckptd_service.stores import open_store
from ckptd_service.stores.azure_account import account_of
from ckptd_service.stores.s3_settings import S3Settings

KEY, SAS = "c2VjcmV0LXNlY3JldA==", "sv=2024-11-04&se=2030-01-01&sp=rwdl&sig=secret%2Bsecret"
OURS, OTHER = "https://ours.blob.core.windows.net", "https://other.blob.core.windows.net"


def set_all(prefix, variables):
    os.environ.update({prefix + name: value for name, value in variables.items()})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"ENCRYPTION": " SSE-S3\r"}, S3Settings(encryption="AES256")),
        ({"ENCRYPTION": '"AWS:KMS"', "ACL": ""}, S3Settings(encryption="aws:kms")),
        ({"KMS_KEY": "'alias/Ours'"}, S3Settings(encryption="aws:kms", kms_key="alias/Ours")),
        ({"STORAGE_CLASS": "Standard-IA"}, S3Settings(storage_class="STANDARD_IA")),
        ({"ACL": "BUCKET_OWNER_FULL_CONTROL"}, S3Settings(acl="bucket-owner-full-control")),
        ({"REQUESTER_PAYS": "False", "ADDRESSING": "auto"}, S3Settings()),
        ({"REQUESTER_PAYS": "1", "ADDRESSING": "Path"}, S3Settings(requester_pays="true", addressing="path")),
    ],
)
def test_s3s_settings(variables, expected):
    before = places.environment_digest("s3://bucket")
    set_all("CKPTD_S3_", variables)
    assert S3Settings.from_environment() == expected
    assert places.environment_digest("s3://bucket") != before


@pytest.mark.parametrize(
    "variables",
    [
        *({"ENCRYPTION": "true"}, {"KMS_KEY": "a # ours"}, {"KMS_KEY": "a", "ENCRYPTION": "AES256"}, {"ACL": "owner"}),
        *({"STORAGE_CLASS": "deep archive"}, {"REQUESTER_PAYS": "maybe"}, {"ADDRESSING": "true"}),
    ],
)
def test_a_bad_s3_setting_is_refused_by_name(variables):
    set_all("CKPTD_S3_", variables)
    with pytest.raises(ValueError, match=f"^CKPTD_S3_{next(iter(variables))}"):
        open_store("s3://bucket")


@pytest.mark.parametrize(
    ("store", "variables", "expected"),
    [
        ("az://box", {"ACCOUNT": "Ours", "KEY": f'"{KEY}"'}, (OURS, KEY, "")),
        ("az://box", {"ACCOUNT_NAME": "ours", "ACCOUNT_KEY": KEY}, (OURS, KEY, "")),
        ("az://box", {"ACCOUNT": "ours"}, (OURS, "", "")),
        ("az://box@ours", {"SAS_TOKEN": f"{OURS}/box?{SAS}"}, (OURS, "", SAS)),
        ("az://box", {"CONNECTION_STRING": f"'AccountName=ours;AccountKey={KEY}'"}, (OURS, KEY, "")),
        ("az://box@other", {"CONNECTION_STRING": f"AccountName=ours;AccountKey={KEY}"}, (OTHER, "", "")),
        ("az://box@other", {"ACCOUNT": "ours", "SAS_TOKEN": SAS}, (OTHER, "", "")),
        (
            "az://box@ours.blob.core.chinacloudapi.cn",
            {"KEY": KEY},
            ("https://ours.blob.core.chinacloudapi.cn", KEY, ""),
        ),
    ],
)
def test_azures_account_and_its_secrets(store, variables, expected):
    set_all("AZURE_STORAGE_", variables)
    account = account_of(Location.of(store))
    assert (account.endpoint.rstrip("/"), account.key, account.sas) == expected
    assert "secret" not in repr(account) and KEY not in repr(account)


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"KEY": KEY}, "names no storage account"),
        ({"CONNECTION_STRING": "DefaultEndpointsProtocol=https"}, "put it in quotes"),
        ({"CONNECTION_STRING": f"AccountKey={KEY};rubbish"}, "malformed"),
        ({"ACCOUNT": "ours", "SAS_TOKEN": "sv=2024-11-04"}, "no signature"),
        ({"SERVICE_ENDPOINT": f"{OURS}?sig={KEY}"}, "address alone"),
        ({"ACCOUNT": "ours", "KEY": f"AccountName=ours;AccountKey={KEY}"}, "holds no key"),
        ({"ACCOUNT": OURS}, "name alone"),
        ({"SERVICE_ENDPOINT": "http://127.0.0.1:9/ours"}, "no TLS"),
    ],
)
def test_a_bad_azure_setting_is_explained(variables, said):
    set_all("AZURE_STORAGE_", variables)
    with pytest.raises(ValueError, match=said) as raised:
        open_store("az://box")
    assert KEY not in str(raised.value)


def test_a_new_key_leads_to_the_same_sidecar_and_another_account_does_not():
    def home(text):
        os.environ["AZURE_STORAGE_CONNECTION_STRING"] = text
        return places.home("az://box")

    assert home("AccountName=ours;AccountKey=a") == home("AccountName=ours;AccountKey=b") != home("AccountName=other")
