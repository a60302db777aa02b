"""Publish and roll back, in the same way for every kind of target."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import Field
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    wait_random_exponential,
)

from edgeproof.checkpoint.source import locate
from edgeproof.config.pipeline import Job
from edgeproof.config.target import Target, fields_in
from edgeproof.errors import InputError, PublishError
from edgeproof.formats.programs import program_of
from edgeproof.publish.artifact import Artifact
from edgeproof.publish.folder import FolderStore
from edgeproof.publish.layout import Index, Version
from edgeproof.publish.lineage import check_succession
from edgeproof.publish.listing import Listed, listed, releases_at
from edgeproof.publish.places import ALONE, normalized, place_of, slot_of
from edgeproof.publish.proof import unchecked
from edgeproof.publish.reading import content_of, local_artifacts, stored_artifacts
from edgeproof.publish.revise import adding, rolling_back
from edgeproof.publish.snapshot import Snapshot
from edgeproof.publish.store import Change, Conflict, Store
from edgeproof.records.base import Record
from edgeproof.records.manifest import Manifest
from edgeproof.workspace import Workspace

logger = logging.getLogger(__name__)
T = TypeVar("T")
BACKOFF = wait_random_exponential(0.2, max=10)
MAX_WAIT_SECONDS = 16 * 60
"""Three of the Hub's five-minute windows."""


class Published(Record):
    location: str
    """The place. It stays the same from release to release."""
    files: str
    """Where this release's files are: the place itself, except on S3."""
    release: str
    """The id of the release that the place holds now."""
    replaced: str | None
    """The id of the release that made way for it."""
    uploaded: bool
    """False if the place held this release already."""
    artifacts: tuple[Listed, ...]
    """What the place holds now."""
    removed: tuple[str, ...] = ()
    """Recipes that had to go, since the variants in one place must come from the same weights."""
    edits: tuple[str, ...] = ()
    """Where the hand edits that were replaced are kept."""
    manifests: tuple[Manifest, ...] = Field(default=(), exclude=True, repr=False)
    """Of `artifacts`, in the same order."""

    @property
    def recipes(self) -> tuple[str, ...]:
        return tuple(each.recipe for each in self.artifacts)


@dataclass(frozen=True)
class Live:
    """The artifact that a new one would replace."""

    store: Store
    artifact: Artifact

    @property
    def location(self) -> str:
        return self.store.location

    @property
    def manifest(self) -> Manifest:
        return self.artifact.manifest

    def copy_to(self, folder: Path) -> None:
        for name, blob in self.artifact.blobs.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(
                _patiently(self.store, partial(content_of, blob, self.store))
            )


def live(target: Target, new: Manifest) -> Live | None:
    store = _open(place_of(target, new.name, new.recipe), target)
    found = _patiently(store, lambda: Snapshot.read(store).last_published(slot_of(new.recipe)))
    return Live(store, found) if found else None


def check_places(jobs: list[Job]) -> dict[str, Target]:
    """Refuse two jobs that would publish to one place. Returns each place with its target."""
    claims: dict[str, dict[str, Job]] = {}
    targets = {}
    for job in jobs:
        recipe = job.recipe.model_dump()
        slot = slot_of(recipe)
        for place, target in {place_of(t, job.name, recipe): t for t in job.targets}.items():
            # Hub repos, and folders on macOS, do not tell letter case apart.
            slots = claims.setdefault(place if place.startswith("s3://") else place.lower(), {})
            for taken, other in slots.items():
                different = (other.model, other.base) != (job.model, job.base)
                if slot == taken or ALONE in (slot, taken) or different:
                    raise _collision(other, job, place)
            slots[slot] = job
            targets[place] = target
    return targets


def check_targets(jobs: list[Job]) -> None:
    """Refuse jobs that could not all be published. Changes nothing."""
    stores = {place: _open(place, target) for place, target in check_places(jobs).items()}
    try:
        for store in {store.access_scope: store for store in stores.values()}.values():
            _patiently(store, store.check_access, attempts=4)
        for job in jobs:
            for target in job.targets:
                store = stores[place_of(target, job.name, job.recipe.model_dump())]
                _patiently(store, partial(_check_occupant, store, job), attempts=4)
    except PublishError as error:
        raise InputError(str(error)) from None


def publish(
    folder: Path, target: Target, force: bool = False, waived: Collection[str] = ()
) -> Published:
    """`force` replaces another model, and publishes what is held back or has a known fault."""
    artifacts = local_artifacts(folder, Workspace.open())
    for artifact in artifacts:
        _refuse_unchecked(artifact, folder, waived)
    places = {place_of(target, a.manifest.name, a.manifest.recipe) for a in artifacts}
    if len(places) > 1:
        raise PublishError(
            f"{folder} holds several ONNX dtypes or GGUF types, which go to one place. "
            f"Take {{recipe}} out of {target.to}."
        )
    store = _open(places.pop(), target)
    return _commit(store, lambda place: adding(place, artifacts, target.max_regression, force))


def rollback(target: Target, recipe: str | None = None, force: bool = False) -> Published:
    """Restore the release before the current one, at or below the target."""
    recipe = recipe and recipe.strip().lower()
    top, stores = _places(target, recipe)
    held = [
        (store, slot, name)
        for store in stores
        if (index := _patiently(store, store.head).index)
        for slot, name in index.release.recipes.items()
    ]
    chosen = [each for each in held if recipe in (None, each[2])]
    if len(chosen) != 1:
        listing = ", ".join(f"{name} in {store.location}" for store, _, name in chosen or held)
        fault = "several releases" if chosen else f"no release of {recipe or 'edgeproof'}"
        advice = f"Name one by its recipe or its place: {listing}." if held else "Check the target."
        raise InputError(f"{top.location} holds {fault}. {advice}")
    store, slot, _ = chosen[0]
    first: list[tuple[Index | None, Change]] = []

    def step_back(place: Snapshot) -> Change:
        """A retry must not go back a second step."""
        now = place.head.index
        if not first:
            first.append((now, rolling_back(place, slot, force)))
        start, change = first[0]
        if now == change.index:
            return replace(change, write=())
        if now != start:
            raise PublishError(
                f"{store.location} got a new release during the rollback. Run it again if needed."
            )
        return change

    return _commit(store, step_back)


def releases(target: Target, recipe: str | None = None) -> list[Listed]:
    """The releases that are kept at or below the target."""
    recipe = recipe and recipe.strip().lower()
    _, stores = _places(target, recipe)
    rows = (row for store in stores for row in _patiently(store, partial(releases_at, store)))
    return [row for row in rows if recipe in (None, row.recipe)]


def _places(target: Target, recipe: str | None) -> tuple[Store, list[Store]]:
    unknown = fields_in(target.to) - ({"recipe"} if recipe else set())
    if unknown:
        raise InputError(f"Write out {{{min(unknown)}}} in {target.to}, or leave that part off.")
    top = _open(normalized(target.to.format(recipe=recipe)), target)
    return top, [_open(place, target) for place in _patiently(top, top.places)]


def _refuse_unchecked(artifact: Artifact, folder: Path, waived: Collection[str]) -> None:
    checks = unchecked(artifact.manifest, waived)
    if not checks:
        return
    programs = ",".join(sorted({program_of(check) or "" for check in checks} - {""}))
    waiver = f", or publish it unchecked with `--waive {programs}`" if programs else ""
    raise PublishError(
        f"{artifact.recipe} in {folder} has checks that were neither run nor waived "
        f"({'; '.join(check.name for check in checks)}). Convert again where they can run{waiver}."
    )


def _check_occupant(store: Store, job: Job) -> None:
    version = store.head().version
    for old in stored_artifacts(store, version).values() if version else ():
        if old.manifest.origin != job.origin:
            try:
                source = locate(job.model, Workspace.open())
            except InputError:
                return  # The job reports that itself.
            check_succession(old.manifest, job.name, job.origin, source, store.location)


def _commit(store: Store, revise: Callable[[Snapshot], Change]) -> Published:
    replaced: list[Index | None] = []  # A commit may land, and yet be reported as failed.

    def attempt() -> tuple[Change, list[str]]:
        with store.exclusive():
            place = Snapshot.read(store)
            change = revise(place)
            if not change.write and change.index == place.head.index:
                return change, []
            replaced.append(place.head.index)
            return change, store.commit(place.head, change)

    change, edits = _patiently(store, attempt)
    now = change.index.release
    before = replaced[-1].release if replaced and replaced[-1] else None
    removed = sorted(set(before.recipes.values()) - set(now.recipes.values())) if before else []
    if removed:
        logger.warning(
            "%s no longer holds %s. A place has one artifact for each dtype, all whole and from "
            "the same weights and tokenizer. Convert the others again, or roll back.",
            store.location,
            ", ".join(removed),
        )
    for copy in edits:
        logger.warning("A hand edit in %s was replaced. It is kept at %s", store.location, copy)
    live = Version(reference=now.id, release=now, published=change.index.published)
    return Published(
        location=store.location,
        files=store.release_location(change.index),
        release=now.id,
        replaced=before.id if before and before.id != now.id else None,
        uploaded=bool(replaced),
        artifacts=tuple(listed(store.location, live, a.slot, a, "live") for a in change.artifacts),
        removed=tuple(removed),
        edits=tuple(edits),
        manifests=tuple(artifact.manifest for artifact in change.artifacts),
    )


def _patiently(store: Store, action: Callable[[], T], attempts: int = 10) -> T:
    def once() -> T:
        with store.session():
            return action()

    return Retrying(
        retry=retry_if_exception_type(Conflict),
        stop=lambda state: (
            state.attempt_number >= attempts or state.idle_for + _pause(state) > MAX_WAIT_SECONDS
        ),
        wait=lambda state: _pause(state) or BACKOFF(state),
        before_sleep=_announce,
        reraise=True,
    )(once)


def _pause(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return error.pause if isinstance(error, Conflict) else 0


def _announce(state: RetryCallState) -> None:
    seconds = _pause(state)
    if seconds:
        logger.warning("The target limits its requests. Waiting %.0f s, as it asks.", seconds)


def _open(location: str, target: Target) -> Store:
    workspace = Workspace.open()
    if location.startswith("s3://"):
        from edgeproof.publish.s3 import S3Store

        return S3Store(location, workspace)
    if location.startswith("hf://"):
        from edgeproof.publish.hub import HubStore

        return HubStore(location, workspace, target.private)
    return FolderStore(location, workspace)


def _collision(one: Job, other: Job, place: str) -> InputError:
    if one.name != other.name:
        advice = "Put {model} in the target."
    elif one.recipe.name != other.recipe.name:
        advice = "Put {recipe} in the target."
    else:
        advice = "Give one of the models or recipes another `name`."
    return InputError(
        f"{one.model} ({one.recipe.name}) and {other.model} ({other.recipe.name}) "
        f"would both publish to {place}. {advice}"
    )
