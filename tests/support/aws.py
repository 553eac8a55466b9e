"""Keeps AWS clients on this machine."""

# With no keys or region, AWS clients go looking for the cloud's metadata service.
OFFLINE_AWS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
}
