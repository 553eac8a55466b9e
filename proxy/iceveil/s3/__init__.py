"""The read-only S3 endpoint that serves governed files."""
