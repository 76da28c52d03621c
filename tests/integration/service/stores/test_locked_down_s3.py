"""Buckets that demand more of a request than its credentials."""

import base64
import contextlib
import json
import os

import pytest

from ckptd_service.errors import StoreError
from ckptd_service.stores import Body, open_store
from support.processes import DOCTOR, ROOT, cli, cli_json, need
from support.s3 import Proxy, S3Server
from support.states import assert_same, weights


def store_finding(store, env):
    return next(
        f for f in json.loads(cli(*DOCTOR, "--store", store, "--json", env=env).stdout) if f["check"] == "store"
    )


def works(serve, store, env):
    """Workers upload it, retention deletes, and another sidecar reads it."""
    sidecar = serve(store=store, env=env)
    with sidecar.client(keep_last=1) as ckpt:
        ckpt.save(1, weights(1))
        ckpt.save(2, weights(2, 34))
    assert_same(sidecar.restart(wipe=True).client().load(), weights(2, 34))
    assert [c["step"] for c in cli_json("ls", "run", "--store", store, env=env)] == [2]


@pytest.fixture
def minio_with_a_key(fast_folder):
    need("minio")
    os.environ["MINIO_KMS_SECRET_KEY"] = f"our-key:{base64.b64encode(bytes(32)).decode()}"
    with contextlib.closing(S3Server("minio", fast_folder)) as server:
        yield server


@pytest.mark.slow
def test_a_policy_that_demands_encryption_accepts_the_setting(minio_with_a_key, serve):
    bucket = (minio := minio_with_a_key).bucket()
    store, policy = f"s3://{bucket}/runs", (ROOT / "deploy" / "s3-policy.json").read_text().replace("my-bucket", bucket)
    denial = {"Effect": "Deny", "Action": ["s3:PutObject"], "Resource": [f"arn:aws:s3:::{bucket}/*"]}
    denial["Condition"] = {"Null": {"s3:x-amz-server-side-encryption": "true"}}
    (policy := json.loads(policy))["Statement"].append(denial)
    env = minio.under(json.dumps(policy))
    assert store_finding(store, env)["remedy"] == "It works if you set CKPTD_S3_ENCRYPTION=AES256."
    assert minio.client.list_objects_v2(Bucket=bucket)["KeyCount"] == 0
    works(serve, store, env | {"CKPTD_S3_KMS_KEY": "our-key"})
    for item in minio.client.list_objects_v2(Bucket=bucket)["Contents"]:
        assert minio.client.head_object(Bucket=bucket, Key=item["Key"])["SSEKMSKeyId"].endswith("our-key")


DEMANDS = {
    "x-amz-server-side-encryption": ("aws:kms", "CKPTD_S3_ENCRYPTION=aws:kms"),
    "x-amz-acl": ("bucket-owner-full-control", "CKPTD_S3_ACL=bucket-owner-full-control"),
    "x-amz-storage-class": ("STANDARD_IA", "CKPTD_S3_STORAGE_CLASS=STANDARD_IA"),
}


@pytest.mark.slow
def test_doctor_finds_all_that_a_bucket_demands_and_that_works(moto, serve, cleanup):
    proxy, store = cleanup.enter_context(contextlib.closing(Proxy(moto))), moto.store()
    denied, env = (403, "AccessDenied"), dict(proxy.env)
    payer = proxy.inject("", denied, when=lambda request: request.headers["x-amz-request-payer"] != "requester")
    lacking = proxy.inject(
        "^PUT", denied, when=lambda r: any(r.headers[h] != value for h, (value, _) in DEMANDS.items())
    )
    for settings in (["CKPTD_S3_REQUESTER_PAYS=true"], [setting for _, setting in DEMANDS.values()]):
        assert store_finding(store, env)["remedy"] == f"It works if you set {' and set '.join(settings)}."
        env |= dict(setting.split("=") for setting in settings)
    before = payer.fired, lacking.fired
    works(serve, store, env)
    assert (payer.fired, lacking.fired) == before


def test_doctor_names_the_key_that_a_bucket_has_by_default(moto, cleanup):
    proxy, bucket = cleanup.enter_context(contextlib.closing(Proxy(moto))), moto.bucket()
    rule = {"ApplyServerSideEncryptionByDefault": {"SSEAlgorithm": "aws:kms", "KMSMasterKeyID": "alias/ours"}}
    header = "x-amz-server-side-encryption-aws-kms-key-id"
    proxy.inject("^PUT", (403, "AccessDenied"), when=lambda request: request.headers[header] != "alias/ours")
    assert "demands a certain key, set CKPTD_S3_KMS_KEY" in store_finding(f"s3://{bucket}", proxy.env)["remedy"]
    moto.client.put_bucket_encryption(Bucket=bucket, ServerSideEncryptionConfiguration={"Rules": [rule]})
    assert "set CKPTD_S3_KMS_KEY=alias/ours." in store_finding(f"s3://{bucket}", proxy.env)["remedy"]


@pytest.mark.parametrize(
    ("code", "cause", "remedy"),
    [
        ("AuthorizationHeaderMalformed", "refused", "AWS_REGION"),
        ("AccessControlListNotSupported", "refused", "Unset CKPTD_S3_ACL"),
        ("InvalidStorageClass", "refused", "CKPTD_S3_STORAGE_CLASS"),
        ("KMS.DisabledException", "refused", "CKPTD_S3_KMS_KEY"),
        ("kms:KeyNotFound", "refused", "CKPTD_S3_KMS_KEY"),
        ("NoSuchKey", "refused", "no bucket or container at its end"),
        ("PathStyleRequestNotAllowed", "refused", "CKPTD_S3_ADDRESSING=virtual"),
        ("KMS.ThrottlingException", "busy", ""),
    ],
)
def test_a_refusal_names_its_setting(s3, proxy, code, cause, remedy):
    os.environ.update(proxy.env, AWS_MAX_ATTEMPTS="1")
    fault = proxy.inject("^PUT", (404 if code == "NoSuchKey" else 400, code))
    with pytest.raises(StoreError, match=remedy or code) as raised:
        open_store(s3.store()).put("key", Body.of(b""))
    fault.lift()
    assert raised.value.cause == cause


@pytest.mark.parametrize(("style", "address"), [("path", "store.test/bucket?"), ("Virtual", "bucket.store.test/?")])
def test_the_addressing_and_the_region_are_as_set(proxy, style, address):
    """The proxy is asked for that host, and answers by itself."""
    seen = []
    proxy.inject("", (403, "AccessDenied"), when=lambda request: not seen.append(request.headers["Authorization"]))
    env = {"AWS_ENDPOINT_URL": "http://store.test", "HTTP_PROXY": proxy.address, "http_proxy": proxy.address}
    os.environ.update(proxy.env | env, CKPTD_S3_ADDRESSING=style, AWS_REGION="eu-north-1")
    with pytest.raises(StoreError):
        open_store("s3://bucket").list("")
    assert proxy.requests[0].startswith(f"GET http://{address}")
    assert "/eu-north-1/s3/" in seen[0]


def test_doctor_points_out_slips_in_the_settings(s3):
    said = cli(*DOCTOR, "--store", s3.store(), env=s3.env | {"CKPTD_S3_SSE": "AES256", "AWS_REGION": "EU (Ireland)"})
    assert "CKPTD_S3_SSE is not a setting" in said.stdout
    assert "Set AWS_REGION" in said.stdout


def test_doctor_warns_of_versions_locks_and_lifecycle_rules(minio):
    def warnings(bucket, env=minio.env):
        found = cli_json(*DOCTOR, "--store", f"s3://{bucket}/runs", env=env)
        return " ".join(each["message"] for each in found if each["verdict"] != "ok")

    def set_rules(*rules):
        rules = [{"Status": "Enabled", "Filter": {"Prefix": prefix}, **rule} for prefix, rule in rules]
        minio.client.put_bucket_lifecycle_configuration(Bucket=bucket, LifecycleConfiguration={"Rules": rules})

    bucket, expiry = minio.bucket(ObjectLockEnabledForBucket=True), {"Expiration": {"Days": 30}}
    least = minio.under((ROOT / "deploy" / "s3-policy.json").read_text().replace("my-bucket", bucket))
    assert "keeps old versions" in warnings(bucket, least)
    old, markers = {"NoncurrentVersionExpiration": {"NoncurrentDays": 3}}, {"ExpiredObjectDeleteMarker": True}
    set_rules(("", old), ("runs/one/", {"Expiration": markers}))
    assert "delete markers" in (said := warnings(bucket)) and "old versions" not in said
    set_rules(("", old | {"Expiration": markers}), ("logs/", expiry))
    assert warnings(bucket) == ""
    set_rules(("ru", expiry))
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "GOVERNANCE", "Days": 1}}}
    minio.client.put_object_lock_configuration(Bucket=bucket, ObjectLockConfiguration=lock)
    said = warnings(bucket)
    assert "Object Lock" in said and "expires or archives" in said and "it was not measured" in said
