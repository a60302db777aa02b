"""Files that cross between machines, stored on S3 under their SHA-256."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.checkpoint.source import confirm_unchanged, locate
from edgeproof.config.pipeline import Job
from edgeproof.config.scoring import Function
from edgeproof.errors import EdgeproofError
from edgeproof.records.base import Record, fingerprint, sha256
from edgeproof.workspace import Usage, Workspace

Digests = dict[str, str]
"""Relative paths and their digests."""


class Inputs(Record):
    """A job as another machine can run it. Its paths mean nothing there."""

    job: Job
    checkpoint: Checkpoint
    calibration: Digests
    evaluation: Digests
    task: Digests
    function: Digests
    """The file of the user's scoring function."""
    warnings: tuple[str, ...] = ()
    """What planning found, for the manifest."""


class Exchange:
    def __init__(self, location: str, workspace: Workspace) -> None:
        self.location = location
        self.workspace = workspace
        self.bucket, _, self.prefix = location.removeprefix("s3://").partition("/")

    def send_inputs(self, job: Job, checkpoint: Checkpoint) -> Inputs:
        for part in filter(None, (checkpoint, checkpoint.base)):
            if part.revision is None:
                confirm_unchanged(part.but(base=None), self.workspace)
                self.send({name: part.folder / name for name in part.digests})
        code = job.scoring.path if isinstance(job.scoring, Function) else None
        return Inputs(
            job=job,
            checkpoint=checkpoint,
            calibration=self._send_file(job.recipe.calibration),
            evaluation=self._send_file(job.evaluation),
            task=self._send_file(job.task),
            function=self._send_file(code),
        )

    def receive_inputs(self, inputs: Inputs) -> tuple[Job, Checkpoint]:
        """The job and its checkpoint, with paths on this machine."""
        job = inputs.job.but(
            recipe=inputs.job.recipe.but(calibration=self._receive_file(inputs.calibration)),
            evaluation=self._receive_file(inputs.evaluation),
            task=self._receive_file(inputs.task),
        )
        if isinstance(job.scoring, Function):
            job = job.but(scoring=job.scoring.but(path=self._receive_file(inputs.function)))
        return job, self._here(inputs.checkpoint)

    def _send_file(self, path: Path | None) -> Digests:
        return self.send({path.name: path}) if path else {}

    def _receive_file(self, digests: Digests) -> Path | None:
        return self.receive(digests) / next(iter(digests)) if digests else None

    def send(self, files: Mapping[str, Path]) -> Digests:
        digests = {name: self.workspace.digest(path) for name, path in files.items()}
        with self._client() as client:
            for name, digest in digests.items():
                key = self._key(digest)
                with self.workspace.lock(f"send-{digest}"):  # A model's jobs all send its weights.
                    if not client.list_objects_v2(Bucket=self.bucket, Prefix=key).get("Contents"):
                        client.upload_file(str(files[name]), self.bucket, key)
        return digests

    def receive(self, digests: Digests) -> Path:
        """A folder in this machine's workspace that holds the files."""
        return self.workspace.make(
            "received", fingerprint(digests), lambda folder: self.fetch(digests, folder)
        ).folder

    def fetch(self, digests: Digests, folder: Path) -> Usage:
        start = time.monotonic()
        with self._client() as client:
            for name, digest in digests.items():
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                client.download_file(self.bucket, self._key(digest), str(path))
                if sha256(path) != digest:
                    client.delete_object(Bucket=self.bucket, Key=self._key(digest))
                    raise EdgeproofError(
                        f"{name} was damaged in {self.location}, and has been removed there. "
                        "Run again."
                    )
        return Usage(seconds=time.monotonic() - start)

    def _here(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with its files on this machine. A Hub model is fetched at its commit."""
        base = checkpoint.base and self._here(checkpoint.base)
        if checkpoint.revision:
            repo = f"{checkpoint.name}@{checkpoint.revision}"
            folder = locate(repo, self.workspace, adapter=bool(base)).folder
        else:
            folder = self.receive(checkpoint.digests)
        return checkpoint.but(folder=folder, base=base)

    def _key(self, digest: str) -> str:
        return f"{self.prefix.strip('/')}/sha256/{digest}".lstrip("/")

    @contextmanager
    def _client(self) -> Iterator[Any]:
        import boto3
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError

        from edgeproof.publish.s3 import CONFIG

        try:
            yield boto3.Session().client("s3", config=CONFIG)
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise EdgeproofError(
                f"ray.exchange: cannot use {self.location}: {error}. Every machine needs "
                "credentials that can list, read and write it."
            ) from None
