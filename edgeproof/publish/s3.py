"""A release on S3 is an immutable prefix, and a pointer to it that is replaced on condition."""

import hashlib
import uuid
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from mimetypes import guess_type
from pathlib import Path
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from botocore import exceptions
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.loaders import create_loader

from edgeproof.errors import PublishError
from edgeproof.publish.layout import INDEX, Blob, Index, Stored
from edgeproof.publish.staging import checked_copy, staging_folder
from edgeproof.publish.store import Change, Conflict, Head
from edgeproof.workspace import Workspace

POINTER = "current.json"
MISSING = ("NoSuchKey", "404")
REFUSED_CONDITION = ("PreconditionFailed", "ConditionalRequestConflict", *MISSING)
NO_ETAG = f'"{"0" * 32}"'
UNSAFE = (
    "conditional writes, so two publishers could overwrite each other. "
    "Upgrade it, or publish to a folder and copy that there."
)
Origin = Path | bytes | str
"""A file, its content, or a key in the bucket."""
LOADER = create_loader()
CONFIG = Config(
    # Stores other than AWS reject boto3's default checksums. Every file is read back instead.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
    retries={"mode": "standard"},
    connect_timeout=10,
)


class S3Store:
    depth = 10

    def __init__(self, location: str, workspace: Workspace) -> None:
        self.location = self.access_scope = location
        self.workspace = workspace
        self.bucket, _, prefix = location.removeprefix("s3://").partition("/")
        self.prefix = prefix and f"{prefix}/"

    @cached_property
    def client(self) -> Any:
        # A session is not safe across threads, and most of a new one's cost is its loader's.
        session = botocore.session.get_session()
        session.register_component("data_loader", LOADER)
        try:
            return boto3.Session(botocore_session=session).client("s3", config=CONFIG)
        except ValueError:
            raise PublishError(
                f"The endpoint for {self.location} is not a URL. "
                "Set AWS_ENDPOINT_URL to one such as https://host:port."
            ) from None

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, Boto3Error, ClientError) as error:
            raise self._explained(error) from None

    def exclusive(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check_access(self) -> None:
        self.head()
        self._check_conditions()

    def places(self) -> list[str]:
        found = []
        level = [self.prefix]
        for _ in range(3):
            below = []
            for prefix in level:
                pages = list(self._pages(prefix, Delimiter="/"))
                if any(o["Key"] == prefix + POINTER for p in pages for o in p.get("Contents", ())):
                    found.append(f"s3://{self.bucket}/{prefix}".rstrip("/"))
                else:
                    below += [o["Prefix"] for p in pages for o in p.get("CommonPrefixes", ())]
            level = below
        return found

    def head(self) -> Head:
        reply = self._get(self.prefix + POINTER)
        if not reply:
            return Head()
        index = Index.parse(reply["Body"].read(), f"{self.location}/{POINTER}")
        return Head(index, index.release.id, reply["ETag"])

    def digests(self, head: Head, names: Collection[str]) -> dict[str, str]:
        """The prefix was read back when it was written, so a file of the right size is trusted."""
        files = head.index.release.files if head.index else {}
        known = [name for name in names if name in files]
        if not known:
            return {}
        prefix = self._key(str(head.reference), "")
        sizes = self._sizes(prefix)
        return {n: files[n].sha256 for n in known if sizes.get(prefix + n) == files[n].size}

    def read(self, stored: Stored) -> bytes:
        file = stored.version.release.files.get(stored.name)
        for key in self._copies_of(stored):
            reply = self._get(key)
            content = reply["Body"].read() if reply else b""
            if Blob.of(content).file == file:
                return content
        return b""

    def commit(self, head: Head, change: Change) -> list[str]:
        self._check_conditions()
        release = change.index.release
        edits = []
        # With its own index, a downloaded prefix is like a published folder.
        blobs = {**change.blobs, INDEX: Blob.of(Index(release=release).encode())}
        for name, blob in blobs.items():
            key = self._key(release.id, name)
            origin = blob.origin
            found = self._digest(key)
            if found == blob.file.sha256:
                continue  # An interrupted upload got this far, or this is a rollback.
            if found:
                copy = f"{self.prefix}edited/{found[:12]}/{name}"
                self._put(copy, blob, key)
                edits.append(f"s3://{self.bucket}/{copy}")
            origins: list[Origin] = []
            origins += self._copies_of(origin) if isinstance(origin, Stored) else [origin]
            if head.version and isinstance(origin, Path) and name not in change.write:
                origins.insert(0, self._key(head.version.reference, name))  # Copied in the store.
            self._fill(key, blob, origins)
        spares = self._sizes(self._spare(""))
        for name, file in release.editable.items():
            spare = self._spare(file.sha256)
            if spare not in spares:
                self._put(spare, blobs[name], self._key(release.id, name))
        self._move_pointer(head, change.index)
        return edits

    def release_location(self, index: Index) -> str:
        return f"{self.location}/releases/{index.release.id}"

    def _check_conditions(self) -> None:
        """Write on conditions that cannot hold. A store checks permission before them."""
        key = f"{self.prefix}probe-{uuid.uuid4().hex}"
        if not self._put_if(key, IfMatch=NO_ETAG):
            return
        try:  # Older MinIO ignores a condition only where the key is missing.
            ignored = self._put_if(key, IfMatch=NO_ETAG) or self._put_if(key, IfNoneMatch="*")
        finally:
            with suppress(ClientError):  # Publishing needs no right to delete.
                self.client.delete_object(Bucket=self.bucket, Key=key)
        if ignored:
            raise PublishError(f"The store behind {self.location} ignores {UNSAFE}")

    def _move_pointer(self, head: Head, index: Index) -> None:
        put = partial(
            self._put_if,
            self.prefix + POINTER,
            Body=index.encode(),
            ContentType="application/json",
            CacheControl="no-cache",
        )
        if put(IfMatch=head.etag) if head.etag else put(IfNoneMatch="*"):
            return
        # Ceph, and so DigitalOcean Spaces, match an ETag only without its quotes.
        if not (head.etag and self.head().etag == head.etag and put(IfMatch=head.etag.strip('"'))):
            raise Conflict.at(self.location)

    def _put_if(self, key: str, **options: str | bytes) -> bool:
        try:
            self.client.put_object(Bucket=self.bucket, Key=key, **options)
        except ClientError as error:
            if _code(error) in REFUSED_CONDITION:
                return False
            if _status(error) == 501 or _code(error) == "NotImplemented":
                raise PublishError(f"The store behind {self.location} has no {UNSAFE}") from None
            raise
        return True

    def _fill(self, key: str, blob: Blob, origins: list[Origin]) -> None:
        for origin in (each for each in origins if each != key):
            self._put(key, blob, origin)
            if self._digest(key) == blob.file.sha256:
                return
            self.client.delete_object(Bucket=self.bucket, Key=key)
        raise PublishError(
            f"s3://{self.bucket}/{key} does not read back as the file that passed the checks. "
            f"{self.location} keeps its release. Publish the artifact again."
        )

    def _put(self, key: str, blob: Blob, origin: Origin) -> None:
        headers = {"ContentType": guess_type(key)[0] or "application/octet-stream"}
        if isinstance(origin, bytes):
            self.client.put_object(Bucket=self.bucket, Key=key, Body=origin, **headers)
        elif isinstance(origin, Path):
            with staging_folder(self.workspace) as folder:
                copy = checked_copy(origin, blob.file, folder)
                self.client.upload_file(str(copy), self.bucket, key, ExtraArgs=headers)
        else:
            try:
                self.client.copy({"Bucket": self.bucket, "Key": origin}, self.bucket, key, headers)
            except ClientError as error:
                if _code(error) not in MISSING:  # Reading back reports that.
                    raise

    def _copies_of(self, stored: Stored) -> list[str]:
        file = stored.version.release.editable.get(stored.name)
        spares = [self._spare(file.sha256)] if file else []
        return [self._key(stored.version.reference, stored.name), *spares]

    def _spare(self, digest: str) -> str:
        return f"{self.prefix}spare/{digest}"

    def _sizes(self, prefix: str) -> dict[str, int]:
        return {o["Key"]: o["Size"] for p in self._pages(prefix) for o in p.get("Contents", ())}

    def _digest(self, key: str) -> str | None:
        reply = self._get(key)
        if not reply:
            return None
        digest = hashlib.sha256()
        for chunk in reply["Body"].iter_chunks(1 << 20):
            digest.update(chunk)
        return digest.hexdigest()

    def _key(self, release: str, name: str) -> str:
        return f"{self.prefix}releases/{release}/{name}"

    def _get(self, key: str) -> Any:
        try:
            return self.client.get_object(Bucket=self.bucket, Key=key)
        except ClientError as error:
            if _code(error) in MISSING:
                return None
            raise

    def _pages(self, prefix: str, **options: str) -> Any:
        paginator = self.client.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=self.bucket, Prefix=prefix, **options)

    def _explained(self, error: BaseException) -> PublishError:
        if isinstance(error, Boto3Error):  # The transfer manager wraps the store's reply.
            error = error.__context__ or error
        if isinstance(error, ClientError):
            status = _status(error)
            reply = f"S3 answered {status} ({_code(error)}) for {self.location}."
            if status == 501:
                return PublishError(f"{reply} The store lacks a part of S3. Choose another target.")
            if status == 429 or status >= 500:
                return Conflict(f"{reply} Run again later.")
            if _code(error) == "NoSuchBucket":
                return PublishError(f"{reply} Create the bucket, or check AWS_ENDPOINT_URL.")
            return PublishError(f"{reply} The credentials must be able to list, get and put there.")
        if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
            return PublishError(
                f"There are no credentials for {self.location}. "
                "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            )
        if isinstance(error, exceptions.ConnectionError):
            return PublishError(
                f"The store behind {self.location} cannot be reached. "
                "Check the network and AWS_ENDPOINT_URL, and run again."
            )
        if isinstance(error, exceptions.HTTPClientError | exceptions.IncompleteReadError):
            return Conflict(f"The connection to {self.location} broke. Run again.")
        if isinstance(error, exceptions.ParamValidationError):
            return PublishError(f"{self.location} names no valid bucket. Use s3://bucket/prefix.")
        return PublishError(f"Cannot use {self.location}: {error}. Check the AWS settings.")


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


def _code(error: ClientError) -> str:
    return str(error.response.get("Error", {}).get("Code"))
