"""A store in an S3 bucket, which replicas share, and temporary credentials for parts of it."""

import json
import logging
import re
import threading
from base64 import b64decode
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from iceveil import aws
from iceveil.api import Json, Unavailable
from iceveil.config.settings import Sts
from iceveil.store.base import ObjectInfo, ObjectStore, disk_errors
from iceveil.telemetry.storage_errors import count_storage_error

log = logging.getLogger(__name__)

_PART_SIZE = 64 * 2**20
_ABSENT = ("404", "NoSuchKey")
_TAKEN = ("PreconditionFailed", "ConditionalRequestConflict")
# A botocore session makes one client at a time.
_CONNECTING = threading.Lock()
_CHAINED_SECONDS = 3600
_AWS_HOST = re.compile(r".*\.(amazonaws\.com(\.cn)?|api\.aws)")


class BucketStore(ObjectStore):
    """An object's last modification is its last use. Creating one needs S3's conditional writes."""

    remote = True

    def __init__(self, location: str, settings: Mapping[str, str]) -> None:
        self.url = location
        self.bucket, _, folder = location.removeprefix("s3://").partition("/")
        self._prefix = f"{folder}/" if folder else ""
        self._settings = settings
        self._clients: dict[str, Any] = {}

    def stat(self, name: str) -> ObjectInfo | None:
        with _errors(*_ABSENT):
            found = self._s3.head_object(**self._at(name))
            return ObjectInfo(name, found["ContentLength"], found["LastModified"].timestamp())
        return None

    def get(self, name: str) -> bytes | None:
        with _errors(*_ABSENT):
            return bytes(self._s3.get_object(**self._at(name))["Body"].read())
        return None

    def put(self, name: str, content: bytes | Path, *, replace: bool = False) -> bool:
        condition = {} if replace else {"IfNoneMatch": "*"}
        with disk_errors(), _errors(*_TAKEN):
            if isinstance(content, Path) and content.stat().st_size > _PART_SIZE:
                self._put_in_parts(name, content, condition)
            else:
                body = content.read_bytes() if isinstance(content, Path) else content
                self._s3.put_object(**self._at(name), Body=body, **condition)
            return True
        return False

    def touch(self, name: str) -> bool:
        with _errors(*_ABSENT):
            self._s3.copy_object(**self._at(name), CopySource=self._at(name), MetadataDirective="REPLACE")
            return True
        return False

    def delete(self, name: str) -> None:
        with _errors(*_ABSENT):
            self._s3.delete_object(**self._at(name))

    def entries(self, folder: str, prefix: str = "") -> Iterator[ObjectInfo]:
        with _errors():
            pages = self._s3.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=f"{self._prefix}{folder}/{prefix}"):
                for item in page.get("Contents", ()):
                    yield ObjectInfo(
                        item["Key"].removeprefix(self._prefix), item["Size"], item["LastModified"].timestamp()
                    )

    def read_only_credentials(self, folders: Sequence[str], sts: Sts) -> dict[str, str]:
        """FileIO settings that read the objects under these folders, and nothing else."""
        partition = sts.role_arn.split(":")[1] if sts.role_arn.startswith("arn:aws") else "aws"
        resources = [f"arn:{partition}:s3:::{self.bucket}/{self._prefix}{folder}/*" for folder in folders]
        with _errors():
            client = self._client("sts", sts.endpoint)
            policy = session_policy(resources, self._s3.meta.endpoint_url)
            keys = _assume_role(client, sts, f"iceveil-{folders[0].rpartition('/')[2]}", policy)
        return {
            "s3.access-key-id": keys["AccessKeyId"],
            "s3.secret-access-key": keys["SecretAccessKey"],
            "s3.session-token": keys["SessionToken"],
            "s3.session-token-expires-at-ms": str(int(keys["Expiration"].timestamp() * 1000)),
            # Always given, or a client would keep the endpoint that it had from loadTable, which is iceveil's.
            "s3.endpoint": self._s3.meta.endpoint_url,
            "s3.path-style-access": str(not _is_virtual(self._settings)).lower(),
            "s3.region": self._s3.meta.region_name,
            "client.region": self._s3.meta.region_name,
        }

    def _put_in_parts(self, name: str, path: Path, condition: Mapping[str, str]) -> None:
        upload = self._at(name) | {"UploadId": self._s3.create_multipart_upload(**self._at(name))["UploadId"]}
        with ExitStack() as on_failure, path.open("rb") as file:
            on_failure.callback(self._s3.abort_multipart_upload, **upload)
            parts = [
                {"PartNumber": number, "ETag": self._s3.upload_part(**upload, PartNumber=number, Body=part)["ETag"]}
                for number, part in enumerate(iter(lambda: file.read(_PART_SIZE), b""), start=1)
            ]
            self._s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts}, **condition)
            on_failure.pop_all()

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self._prefix + name}

    @property
    def _s3(self) -> Any:
        return self._client("s3")

    def _client(self, service: str, endpoint: str | None = None) -> Any:
        with _CONNECTING:
            if service not in self._clients:
                self._clients[service] = _connect(service, endpoint, self._settings)
            return self._clients[service]


def _is_virtual(settings: Mapping[str, str]) -> bool:
    return aws.is_virtual(settings, by_default=not aws.endpoint(settings))


def _connect(service: str, endpoint: str | None, settings: Mapping[str, str]) -> Any:
    import botocore.config

    config = botocore.config.Config(
        signature_version=botocore.UNSIGNED if aws.is_on(settings, "anonymous") else None,
        s3={"addressing_style": "virtual" if _is_virtual(settings) else "path"},
        connect_timeout=float(settings.get("s3.connect-timeout", 10)),
        read_timeout=float(settings.get("s3.request-timeout", 60)),
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=128,
        # Many S3-compatible servers do not know the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    url = endpoint or (aws.endpoint(settings) if "s3.endpoint" in settings else None)
    client = aws.session(settings).create_client(service, aws.region(settings), endpoint_url=url, config=config)
    standing = _standing_parameters(settings)

    def add_standing(params: dict[str, Any], model: Any, **_: Any) -> None:
        params.update({name: value for name, value in standing.items() if name in model.input_shape.members})

    client.meta.events.register("provide-client-params.s3", add_standing)
    return client


def _standing_parameters(settings: Mapping[str, str]) -> dict[str, str | bytes]:
    """What goes with every S3 call that takes it: the encryption, and who pays."""
    parameters: dict[str, str | bytes] = {"RequestPayer": "requester"} if aws.is_on(settings, "requester-pays") else {}
    kind, key = aws.encryption(settings)
    if kind == "custom":
        for side in ("", "CopySource"):
            parameters |= {f"{side}SSECustomerAlgorithm": "AES256", f"{side}SSECustomerKey": b64decode(key or "")}
    elif kind != "none":
        parameters |= {"ServerSideEncryption": aws.ALGORITHMS[kind]} | ({"SSEKMSKeyId": key} if key else {})
    return parameters


def session_policy(resources: Sequence[str], s3_endpoint: str) -> Json:
    """Allows reading these objects. It only narrows the role, which must allow the bucket's KMS key itself."""
    statements: list[Json] = [{"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": resources}]
    # Other servers may reject a policy with an action that they do not know.
    if _AWS_HOST.fullmatch(urlsplit(s3_endpoint).hostname or ""):
        through_s3 = {"StringLike": {"kms:ViaService": ["s3.*.amazonaws.com", "s3.*.amazonaws.com.cn"]}}
        statements.append({"Effect": "Allow", "Action": ["kms:Decrypt"], "Resource": "*", "Condition": through_s3})
    return {"Version": "2012-10-17", "Statement": statements}


def _assume_role(client: Any, sts: Sts, session_name: str, policy: Json) -> Any:
    """STS's `Credentials`, for `sts.duration`, or for an hour where role chaining allows no more."""
    from botocore.exceptions import ClientError

    request = {"RoleArn": sts.role_arn, "RoleSessionName": session_name, "Policy": json.dumps(policy)}
    try:
        return client.assume_role(**request, DurationSeconds=int(sts.duration))["Credentials"]
    except ClientError as error:
        if sts.duration <= _CHAINED_SECONDS or "DurationSeconds" not in str(error):
            raise
    log.warning("STS allows this role no session as long as store.sts.duration, so one hour is used")
    return client.assume_role(**request, DurationSeconds=_CHAINED_SECONDS)["Credentials"]


@contextmanager
def _errors(*expected: str) -> Iterator[None]:
    """Leave the block quietly on an expected error code. Any other failure is an Unavailable."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (BotoCoreError, ClientError) as error:
        code = error.response.get("Error", {}).get("Code") if isinstance(error, ClientError) else type(error).__name__
        if code not in expected:
            log.error(
                "The store's bucket failed: %s %s",
                getattr(error, "operation_name", ""),
                count_storage_error("store", error),
            )
            raise Unavailable(f"iceveil's store cannot be read or written ({code})") from None
