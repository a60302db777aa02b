"""GGUF files of tiny models, written without the stages, and copies with their metadata changed."""

from importlib.resources import files

from edgeproof_llama import gguf

from edgeproof.checkpoint.credits import credits_of
from edgeproof.checkpoint.load import load_model
from edgeproof.checkpoint.sidecars import write_sidecars
from edgeproof.config.recipe import Recipe
from edgeproof.formats.gguf import format as target
from edgeproof.formats.interface import About, Export
from edgeproof.graph.trace import trace
from edgeproof.quantize.store import Weights
from tests.vocabularies import checkpoint_of

CONTEXT = 128


def released(name):
    """A model's own chat template, from llama.cpp's collection."""
    return (files("edgeproof_llama") / f"models/templates/{name}.jinja").read_text()


def exported(source, folder, recipe="gguf-f16", context=CONTEXT, tools=(), kwargs=None):
    checkpoint = checkpoint_of(source).but(chat_template_kwargs=kwargs or {})
    model = load_model(checkpoint)
    folder.mkdir()
    return Export(
        traced=trace("tiny", model, context),
        weights=Weights(model.get_parameter, folder),
        model=model,
        tokenizer=write_sidecars(checkpoint, model, folder / "artifact"),
        recipe=Recipe.model_validate(recipe),
        context=context,
        name=source.name,
        about=About(credits_of(checkpoint, None), list(tools)),
    )


def written(export):
    target.write(export, folder := export.tokenizer.path.parent)
    (file,) = folder.glob("*.gguf")
    return file


def changed(file, path, **changes):
    """Keys are those under `tokenizer.`, with `__` for a dot. None removes one."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    changes = {f"tokenizer.{key.replace('__', '.')}": value for key, value in changes.items()}
    assert changes.keys() <= reader.fields.keys()
    for key, field in reader.fields.items():
        if (
            not key.startswith("GGUF.")
            and (value := changes.get(key, field.contents())) is not None
        ):
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
