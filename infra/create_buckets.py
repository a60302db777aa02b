"""Make the buckets named on the command line, once the S3 store takes writes."""

import sys

import boto3
from tenacity import retry, stop_after_delay, wait_fixed


@retry(stop=stop_after_delay(120), wait=wait_fixed(1), reraise=True)
def create(bucket: str) -> None:
    client = boto3.client("s3")
    if bucket not in [each["Name"] for each in client.list_buckets()["Buckets"]]:
        client.create_bucket(Bucket=bucket)
    client.put_object(Bucket=bucket, Key="ready", Body=b"ready")
    client.delete_object(Bucket=bucket, Key="ready")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        create(name)
