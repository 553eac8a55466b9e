"""An S3 server's address and keys, in the forms that its clients take."""

from dataclasses import dataclass

import botocore.session

REGION = "us-east-1"


@dataclass(frozen=True)
class S3:
    endpoint: str
    access_key: str = "admin"
    secret_key: str = "admin-secret-key"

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
        }

    def client(self, service: str = "s3"):
        """A botocore client with the administrator's keys."""
        return botocore.session.Session().create_client(
            service,
            region_name=REGION,
            endpoint_url=self.endpoint,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
        )

    def keys(self, bucket: str, prefix: str = "") -> set[str]:
        """The name of every object under a prefix."""
        pages = self.client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return {item["Key"] for page in pages for item in page.get("Contents", [])}
