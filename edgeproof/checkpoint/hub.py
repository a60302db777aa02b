"""Read a model repo on the Hugging Face Hub, and say precisely why one cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.file_download import repo_folder_name

from edgeproof.checkpoint.files import ADAPTER_CONFIG, names_in
from edgeproof.errors import InputError

UNREACHABLE = (httpx2.TransportError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError)


@dataclass(frozen=True)
class Listing:
    commit: str
    names: list[str]
    online: bool


def list_files(repo: str, revision: str | None) -> Listing:
    with _explained(repo, revision):
        try:
            info = HfApi().model_info(repo, revision=revision, timeout=60)
        except UNREACHABLE:
            for config in ("config.json", ADAPTER_CONFIG):
                cached = try_to_load_from_cache(repo, config, revision=revision)
                if isinstance(cached, str):
                    folder = Path(cached).parent
                    return Listing(folder.name, names_in(folder), False)
            raise
    return Listing(str(info.sha), [file.rfilename for file in info.siblings or []], True)


def snapshot_folder(repo: str, commit: str) -> Path:
    repo_folder = repo_folder_name(repo_id=repo, repo_type="model")
    return Path(constants.HF_HUB_CACHE, repo_folder, "snapshots", commit)


def fetch(repo: str, revision: str | None, names: list[str], expected: str | None = None) -> None:
    """Download files. Asking for the first by branch lets an offline run find the commit."""
    with _explained(repo, revision):
        for name in names[:1]:
            hf_hub_download(repo, name, revision=revision)
        for name in names:
            hf_hub_download(repo, name, revision=expected or revision)


def describe(repo: str, commit: str, name: str) -> tuple[str, int] | None:
    """A large file's SHA-256 and size. A small file has no such ETag, and is downloaded."""
    with _explained(repo, commit):
        metadata = get_hf_file_metadata(hf_hub_url(repo, name, revision=commit))
    if metadata.etag and len(metadata.etag) == 64 and metadata.size:
        return metadata.etag, metadata.size
    fetch(repo, commit, [name])
    return None


def tensor_types(repo: str, commit: str, name: str) -> set[str]:
    """Those of a safetensors file, from its header alone."""
    with _explained(repo, commit):
        header = HfApi().parse_safetensors_file_metadata(repo, name, revision=commit)
    return {tensor.dtype for tensor in header.tensors.values()}


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:  # Before its parent class, RepositoryNotFoundError.
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo} is not a folder here, and the Hub has no model of that name. "
            "Check the spelling; for a private repo, run `hf auth login` or set HF_TOKEN."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{repo} has no revision {revision}. Give a branch, tag or commit."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = "Try again later." if status >= 429 else "Check the name, revision and HF_TOKEN."
        raise InputError(
            f"{repo} is not a folder here, and the Hub answered {status} for it. {advice}"
        ) from None
    except UNREACHABLE:
        raise InputError(
            f"The Hub cannot be reached, and {repo} is not in its local cache. "
            "Check the network and HF_HUB_OFFLINE, or give a folder."
        ) from None
