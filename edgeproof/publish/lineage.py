"""Tell a new version of a model from another model."""

from edgeproof.checkpoint.record import Checkpoint
from edgeproof.errors import PublishError
from edgeproof.records.manifest import Manifest, Source
from edgeproof.text.names import named_origin, safe_name

WEIGHTS = (".safetensors", ".bin")


def origin_in(manifest: Manifest) -> str | None:
    """Where none is recorded, a name that is not the source's own shows that it was given."""
    if manifest.origin or manifest.name == safe_name(manifest.source.name):
        return manifest.origin
    return named_origin(manifest.name)


def check_succession(
    old: Manifest, name: str, origin: str | None, source: Source | Checkpoint, location: str
) -> None:
    """Refuse to put a model in the place of `old`, unless it is a version of it."""
    before = origin_in(old)
    namesake = source.name.lower() == old.source.name.lower()
    same_origin = origin == before if origin and before else namesake
    same_weights = _weights(source) == _weights(old.source) != set()
    if same_origin or same_weights or origin == named_origin(old.name):
        return
    other = f"{source.name} from elsewhere" if namesake else source.name
    apart = "Give it another `name`" if name == old.name else "Put {model} in the target"
    raise PublishError(
        f"{location} holds {old.source.name}, and {other} is not known to be a version of it. "
        f"{apart} to keep both. To replace it, give it `name: {old.name}` in a pipeline, "
        "or convert without a target and use `edgeproof publish --force`."
    )


def _weights(source: Source | Checkpoint) -> set[str]:
    return {digest for name, digest in source.digests.items() if name.endswith(WEIGHTS)}
