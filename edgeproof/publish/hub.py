"""A release on the Hugging Face Hub is one commit, made on top of the commit that was read."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import httpx2
from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    RepoFile,
    errors,
    get_session,
    get_token,
    hf_hub_url,
)
from huggingface_hub.utils import (
    build_hf_headers,
    hf_raise_for_status,
    parse_ratelimit_headers,
    validate_repo_id,
)

from edgeproof.errors import InputError, PublishError
from edgeproof.publish.card import CARD, front_page, is_front_page
from edgeproof.publish.layout import INDEX, Blob, Index, Stored, stays_inside
from edgeproof.publish.reading import content_of
from edgeproof.publish.staging import checked_copy, staging_folder
from edgeproof.publish.store import Change, Conflict, Head, changed
from edgeproof.records.manifest import MANIFEST, Manifest
from edgeproof.workspace import Workspace

LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that can write to it."
Operation = CommitOperationAdd | CommitOperationCopy | CommitOperationDelete


class HubStore:
    depth = 10

    def __init__(self, location: str, workspace: Workspace, private: bool) -> None:
        parts = location.removeprefix("hf://").split("/")
        try:
            owner, name, *folders = map(stays_inside, parts)
            validate_repo_id(f"{owner}/{name}")
        except ValueError:
            raise InputError(
                f"{location} is not a Hub target. Use hf://owner/repo, in letters, digits and -_."
            ) from None
        self.location = location
        self.workspace = workspace
        self.private = private
        self.repo = self.access_scope = f"{owner}/{name}"
        self.prefix = "".join(f"{folder}/" for folder in folders)
        self.api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._trees: dict[str, dict[str, RepoFile]] = {}
        self._contents: dict[str, bytes] = {}  # By git's blob id.

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            yield
        # The client wraps a failed upload in RuntimeError, and a refused card in ValueError.
        except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
            raise self._explained(error) from None

    def exclusive(self) -> AbstractContextManager[None]:
        return nullcontext()

    def check_access(self) -> None:
        if not get_token():
            raise PublishError(f"There is no token for hf://{self.repo}. {LOG_IN}")
        try:
            self.api.auth_check(self.repo, write=True)
        except errors.GatedRepoError:
            raise
        except errors.RepositoryNotFoundError:
            user = self.api.whoami(cache=True)
            owners = [user, *(o for o in user.get("orgs", ()) if o.get("roleInOrg") != "read")]
            role = user.get("auth", {}).get("accessToken", {}).get("role")
            ours = self.repo.partition("/")[0].lower() in {o["name"].lower() for o in owners}
            if role == "read" or not ours:
                raise PublishError(
                    f"hf://{self.repo} does not exist, and this token of {user['name']} "
                    f"cannot create it. {LOG_IN}"
                ) from None

    def places(self) -> list[str]:
        inside = [p for p in self._indexes(self._latest()) if p.startswith(self.prefix)]
        near = [place for place in inside if place.removeprefix(self.prefix).count("/") <= 2]
        return [f"hf://{self.repo}/{place}".rstrip("/") for place in near]

    def head(self) -> Head:
        commit = self._latest()
        return Head(self._index(commit, self.prefix), commit)

    def digests(self, head: Head, names: Collection[str]) -> dict[str, str]:
        digests = {name: self._digest(head.reference, self.prefix + name) for name in names}
        if not self.prefix and is_front_page(self._content(head.reference, CARD)):
            digests.pop(CARD, None)  # It gives way to a release at the root.
        return {name: digest for name, digest in digests.items() if digest}

    def read(self, stored: Stored) -> bytes:
        return self._content(self._commit_with(stored), self.prefix + stored.name)

    def commit(self, head: Head, change: Change) -> list[str]:
        blobs = {self.prefix + name: change.blobs[name] for name in change.write}
        blobs[self.prefix + INDEX] = Blob.of(change.index.encode())
        blobs |= self._front_page(head.reference, change)
        if CARD in blobs:
            self._check_card(content_of(blobs[CARD], self))
        if not head.reference:
            self.api.create_repo(self.repo, private=self.private, exist_ok=True)
            if self._latest():
                raise Conflict.at(self.location)  # Build on the new repo's first commit.
        with staging_folder(self.workspace) as folder:
            operations = [self._operation(path, blob, folder) for path, blob in blobs.items()]
            self._upload([each for each in operations if isinstance(each, CommitOperationAdd)])
            operations += [CommitOperationDelete(self.prefix + name) for name in change.delete]
            made = self.api.create_commit(
                self.repo, operations, commit_message=change.message, parent_commit=head.reference
            )
        for path, blob in blobs.items():
            if self._digest(made.oid, path) != blob.file.sha256:
                raise PublishError(
                    f"Commit {made.oid} of hf://{self.repo} does not hold the {path} that was "
                    "sent. Publish again, or run `edgeproof rollback`."
                )
        return [f"hf://{self.repo}@{head.reference}/{self.prefix}{n}" for n in change.edited]

    def release_location(self, index: Index) -> str:
        return self.location

    def _operation(self, path: str, blob: Blob, folder: Path) -> Operation:
        origin = blob.origin
        if isinstance(origin, Stored):
            source = self.prefix + origin.name
            commit = self._commit_with(origin)
            if self._digest(commit, source) != blob.file.sha256:
                raise changed(f"hf://{self.repo}/{source} at {commit}")
            return CommitOperationCopy(source, path, src_revision=commit)
        if isinstance(origin, Path):
            origin = checked_copy(origin, blob.file, folder)
        return CommitOperationAdd(path, origin)

    def _commit_with(self, stored: Stored) -> str:
        """The release's last commit or, if the file had been edited by then, its first."""
        last = stored.version.reference
        file = stored.version.release.files.get(stored.name)
        intact = not file or self._digest(last, self.prefix + stored.name) == file.sha256
        if intact or self.prefix + INDEX not in self._tree(last):
            return last
        (index,) = self.api.get_paths_info(
            self.repo, self.prefix + INDEX, expand=True, revision=last
        )
        return index.last_commit.oid if index.last_commit else last

    def _check_card(self, card: bytes) -> None:
        """The client asks this only in its commit, when the weights have been uploaded."""
        reply = get_session().post(
            f"{self.api.endpoint}/api/validate-yaml",
            json={"content": card.decode(), "repoType": "model"},
            headers=build_hf_headers(),
            timeout=60,
        )
        if reply.status_code == 400:
            faults = "; ".join(each["message"] for each in reply.json().get("errors", ()))
            raise PublishError(
                f"The Hub refuses the metadata in {CARD}: {faults}. Nothing was uploaded. "
                "Mend it in the source's card, or set `license` in the pipeline."
            )
        hf_raise_for_status(reply)

    def _upload(self, additions: list[CommitOperationAdd]) -> None:
        self.api.preupload_lfs_files(self.repo, additions, free_memory=False)
        # The Hub drops these from a commit and reports success. The client has no public flag.
        ignored = [each.path_in_repo for each in additions if each._should_ignore]
        if ignored:
            raise PublishError(
                f"The .gitignore of hf://{self.repo} excludes {ignored[0]}. "
                "Nothing was published. Change it, and run again."
            )

    def _front_page(self, commit: str | None, change: Change) -> dict[str, Blob]:
        """The Hub shows only the root's card, so one there lists the folders' artifacts."""
        places = self._indexes(commit)
        taken = CARD in self._tree(commit) and not is_front_page(self._content(commit, CARD))
        if not self.prefix or "" in places or taken:
            return {}
        manifests = {place: self._content(commit, place + MANIFEST) for place in places}
        ours = change.blobs[MANIFEST].origin
        if isinstance(ours, bytes):
            manifests[self.prefix] = ours
        return {CARD: Blob.of(front_page(_readable(manifests)))}

    def _latest(self) -> str | None:
        try:
            return self.api.model_info(self.repo, timeout=60).sha
        except errors.GatedRepoError:
            raise
        except errors.RepositoryNotFoundError:
            return None

    def _indexes(self, commit: str | None) -> list[str]:
        paths = sorted(path for path in self._tree(commit) if Path(path).name == INDEX)
        return [path.removesuffix(INDEX) for path in paths]

    def _index(self, commit: str | None, prefix: str) -> Index | None:
        if prefix + INDEX not in self._tree(commit):
            return None
        return Index.parse(self._content(commit, prefix + INDEX), f"{self.location}/{INDEX}")

    def _tree(self, commit: str | None) -> dict[str, RepoFile]:
        if commit is None:
            return {}
        if commit not in self._trees:
            try:
                entries = list(self.api.list_repo_tree(self.repo, recursive=True, revision=commit))
            except errors.RevisionNotFoundError:  # The owner has squashed the history.
                entries = []
            self._trees[commit] = {e.path: e for e in entries if isinstance(e, RepoFile)}
        return self._trees[commit]

    def _digest(self, commit: str | None, path: str) -> str | None:
        file = self._tree(commit).get(path)
        if not file:
            return None
        if file.lfs:
            return str(file.lfs.sha256)
        return hashlib.sha256(self._content(commit, path)).hexdigest()

    def _content(self, commit: str | None, path: str) -> bytes:
        file = self._tree(commit).get(path)
        if not file:
            return b""
        if file.blob_id not in self._contents:
            url = hf_hub_url(self.repo, path, revision=commit, endpoint=self.api.endpoint)
            reply = get_session().get(
                url, headers=build_hf_headers(), follow_redirects=True, timeout=60
            )
            hf_raise_for_status(reply)
            self._contents[file.blob_id] = reply.content
        return self._contents[file.blob_id]

    def _explained(self, error: BaseException) -> PublishError:
        """Names no URL: an upload's is signed."""
        where = f"hf://{self.repo}"
        if isinstance(error, RuntimeError) and error.__cause__:
            error = error.__cause__
        if isinstance(error, errors.HfHubHTTPError | httpx2.HTTPStatusError):
            status = error.response.status_code
            if status in (409, 412):
                return Conflict.at(self.location)
            if status == 429 or status >= 500:  # The commit may have landed all the same.
                pause = _pause(error.response.headers)
                when = f"in {pause} s" if pause else "later"
                return Conflict(f"The Hub answered {status} for {where}. Run again {when}.", pause)
            said = getattr(error, "server_message", None)
            advice = LOG_IN if status in (401, 403, 404) else "Mend that, and run again."
            return PublishError(
                f"The Hub answered {status} for {where}{f' ({said})' if said else ''}. {advice}"
            )
        if isinstance(error, httpx2.ConnectError | errors.OfflineModeIsEnabled):
            return PublishError(
                f"The Hub cannot be reached for {where}. "
                "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, and run again."
            )
        if isinstance(error, httpx2.TransportError | json.JSONDecodeError):
            # The card's validator reads an error page as JSON before it looks at the status.
            return Conflict(f"The Hub's reply for {where} was broken. Run again later.")
        return PublishError(f"Cannot publish to {where}: {str(error).partition('?')[0]}")


def _pause(headers: Mapping[str, str]) -> int:
    """Seconds until the rate limit's window opens again, or 0 if the reply does not say."""
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds + 1
    after = headers.get("retry-after", "")
    return int(after) + 1 if after.isdecimal() else 0


def _readable(manifests: Mapping[str, bytes]) -> dict[str, Manifest]:
    """By their cards' paths. Another folder's damage does not stop this release."""
    cards = {}
    for place, content in sorted(manifests.items()):
        with suppress(ValueError):
            cards[place + CARD] = Manifest.model_validate_json(content)
    return cards
