"""LiteRT-LM files of tiny models, written without the stages, and copies with a change."""

from dataclasses import replace

from edgeproof.formats.interface import Subject
from edgeproof.formats.litertlm import format as target
from edgeproof.formats.litertlm.container import Container, Section, SectionType, write_container
from tests.formats.gguf import files

CONTEXT = 256


def exported(source, folder, recipe="litertlm-fp32", context=CONTEXT):
    return files.exported(source, folder, recipe, context)


def written(export):
    folder = export.tokenizer.path.parent
    target.write(export, folder)
    return folder / target.MODEL


def subject_of(file, export):
    return Subject(file, export.context, export.tokenizer, export.model, file.parent)


def changed(file, path, change_metadata=None, tokenizer=None, labels=None):
    container = Container(file)
    sections = list(container.sections)
    if change_metadata:
        metadata = container.metadata()
        change_metadata(metadata)
        sections[0] = Section.of(SectionType.LlmMetadataProto, metadata.SerializeToString())
    if tokenizer:
        sections[sections.index(container.tokenizer())] = tokenizer
    if labels:
        decoder = container.decoder()
        sections[sections.index(decoder)] = replace(decoder, labels={**decoder.labels, **labels})
    write_container(path, sections)
    return path


def failures(measurements):
    return {each.name: each.detail for each in measurements if each.status == "failed"}
