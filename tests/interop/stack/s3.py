"""An S3 server's address and keys, in the forms that its clients take."""

from dataclasses import dataclass

import botocore.session

REGION = "us-east-1"


@dataclass(frozen=True)
class S3:
    endpoint: str
    access_key: str = "admin"
    secret_key: str = "admin-secret-key"
    session_token: str | None = None

    @property
    def properties(self) -> dict[str, str]:
        """FileIO settings for PyIceberg and Java alike."""
        return {
            "s3.endpoint": self.endpoint,
            "s3.access-key-id": self.access_key,
            "s3.secret-access-key": self.secret_key,
            "s3.path-style-access": "true",
            "s3.region": REGION,
            "client.region": REGION,
        } | ({"s3.session-token": self.session_token} if self.session_token else {})

    def temporary(self) -> "S3":
        """The same rights under keys from STS, as catalogs vend them. Trino accepts no others."""
        keys = self.client("sts").assume_role(
            RoleArn="arn:aws:iam::000000000000:role/catalog", RoleSessionName="catalog", DurationSeconds=12 * 3600
        )["Credentials"]
        return S3(self.endpoint, keys["AccessKeyId"], keys["SecretAccessKey"], keys["SessionToken"])

    def client(self, service: str = "s3"):
        """A botocore client with these keys."""
        return botocore.session.Session().create_client(
            service,
            region_name=REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            aws_session_token=self.session_token,
        )

    def keys(self, bucket: str, prefix: str = "") -> set[str]:
        """The name of every object under a prefix."""
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return {item["Key"] for page in pages for item in page.get("Contents", [])}
