"""Publish and roll back, in the same way for every kind of target."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from edgeproof.config.pipeline import Job, Target
from edgeproof.errors import InputError, PublishError
from edgeproof.publish.artifact import local_artifacts
from edgeproof.publish.folder import FolderStore
from edgeproof.publish.layout import Index
from edgeproof.publish.places import ALONE, fields_of, normalized, place_of, slot_of
from edgeproof.publish.revise import Place
from edgeproof.publish.store import Change, Conflict, Store
from edgeproof.records.base import Record
from edgeproof.workspace import Workspace

logger = logging.getLogger(__name__)
ON_CONFLICT = Retrying(
    retry=retry_if_exception_type(Conflict),
    stop=stop_after_attempt(10),
    wait=wait_random_exponential(0.2, max=10),
    reraise=True,
)


class Published(Record):
    location: str
    """The place. It stays the same from release to release."""
    files: str
    """Where this release's files are: the place itself, except on S3."""
    uploaded: bool
    """False if the place held this release already."""
    recipes: tuple[str, ...]
    """What the place holds now."""
    removed: tuple[str, ...] = ()
    """Recipes that had to go, since ONNX dtypes in one place must come from the same weights."""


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
                if slot == taken or ALONE in (slot, taken) or other.model != job.model:
                    raise _collision(other, job, place)
            slots[slot], targets[place] = job, target
    return targets


def check_targets(jobs: list[Job]) -> None:
    """Refuse jobs that could not all be published. Changes nothing."""
    stores = [_open(place, target) for place, target in check_places(jobs).items()]
    for store in {store.access_scope: store for store in stores}.values():
        try:
            for attempt in ON_CONFLICT.copy(stop=stop_after_attempt(4)):
                with attempt, store.session():
                    store.check_access()
        except PublishError as error:
            raise InputError(str(error)) from None


def publish(folder: Path, target: Target) -> Published:
    artifacts = local_artifacts(folder, Workspace.open())
    places = {place_of(target, a.manifest.name, a.manifest.recipe) for a in artifacts}
    if len(places) > 1:
        raise PublishError(
            f"{folder} holds several ONNX dtypes, which go to one place. "
            f"Take {{recipe}} out of {target.to}."
        )
    store = _open(places.pop(), target)
    return _commit(store, lambda place: place.adding(artifacts, target.max_regression))


def rollback(target: Target, recipe: str | None = None) -> Published:
    """Restore the release before the current one, at or below the target."""
    recipe = recipe and recipe.strip().lower()
    if unknown := fields_of(target) - ({"recipe"} if recipe else set()):
        raise InputError(f"Write out {{{min(unknown)}}} in {target.to} to roll it back.")
    top = _open(normalized(target.to.format(recipe=recipe)), target)
    with top.session():
        stores = [_open(place, target) for place in top.places()]
        held = [
            (store, slot, name)
            for store in stores
            if (index := store.head().index)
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

    def step_back(place: Place) -> Change:
        """A retry must not go back a second step."""
        now = place.head.index
        if not first:
            first.append((now, place.rolled_back(slot)))
        start, change = first[0]
        if now == change.index:
            return replace(change, write=())
        if now != start:
            raise PublishError(
                f"{store.location} got a new release during the rollback. Run it again if needed."
            )
        return change

    return _commit(store, step_back)


def _commit(store: Store, revise: Callable[[Place], Change]) -> Published:
    uploaded, removed = False, set[str]()
    for attempt in ON_CONFLICT.copy():
        with attempt, store.session(), store.exclusive():
            place = Place.read(store)
            change, before = revise(place), place.head.index
            recipes = change.index.release.recipes
            if change.write or change.index != before:
                uploaded = True
                old = before.release.recipes if before else {}
                removed = set(old.values()) - set(recipes.values())
                store.commit(place.head, change)
    if removed:
        logger.warning(
            "%s no longer holds %s. A place has one artifact for each dtype, all whole and from "
            "the same weights and tokenizer. Convert the others again, or roll back.",
            store.location,
            ", ".join(sorted(removed)),
        )
    return Published(
        location=store.location,
        files=store.release_location(change.index),
        uploaded=uploaded,
        recipes=tuple(recipes.values()),
        removed=tuple(sorted(removed)),
    )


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
