"""The rows of an encoder's task, and what is wrong with them before any weights are read."""

from collections.abc import Iterable
from dataclasses import replace

from edgeproof.config.rows import NO_ANSWER, RowFile, column_name
from edgeproof.data.columns import listed
from edgeproof.data.labelled import Example, read_examples
from edgeproof.data.task import MAX_ROWS
from edgeproof.errors import InputError
from edgeproof.records.encoding import TAGGER, Encoding


def held_out(
    examples: Iterable[Example], calibration: RowFile | None, encoding: Encoding
) -> list[Example]:
    """Those whose text the model was not calibrated on."""
    seen = {each.spelling for each in read_examples(calibration, encoding)} if calibration else ()
    return [each for each in examples if each.spelling not in seen]


def task_examples(
    file: RowFile, encoding: Encoding, calibration: RowFile | None = None
) -> list[Example]:
    """A task's rows, with labels as the model names them, less those that calibration has."""
    examples = read_examples(file, encoding, MAX_ROWS)
    unread = dict.fromkeys(name for each in examples for name in each.unread)
    has_answers = any(each.has_answer for each in examples)
    if unread and not has_answers and file.columns.answer != NO_ANSWER:
        raise InputError(
            f"{file.path}: no row has a label or a right document, and these columns are not "
            f"read: {listed(unread)}. Name the answer's with answer_column (--answer-column). Or "
            f"give that as {NO_ANSWER}, to measure only agreement with the original."
        )
    if encoding.labels:
        examples = [_with_names(each, encoding) for each in examples]
    kept = held_out(examples, calibration, encoding)
    if not kept:
        raise InputError(
            f"Every row of {file.path} is in the calibration file, so none can judge the task. "
            "Calibrate on other rows."
        )
    if not encoding.labels and len({each.spelling for each in kept}) < 3:
        raise InputError(f"{file.path} has too few texts to search among. Give three or more.")
    return kept


def _with_names(example: Example, encoding: Encoding) -> Example:
    """Its labels as the model spells them. A number stands for the label at that index."""
    if example.labels is None:
        return example
    names = {str(index): name for index, name in enumerate(encoding.labels)}
    names |= {column_name(name): name for name in encoding.labels}
    names |= {name: name for name in encoding.labels}

    def known(label: str) -> str | None:
        return names.get(label) or names.get(column_name(label).removesuffix(".0"))

    given = example.labels
    is_multiple = encoding.kind == TAGGER or encoding.activation == "sigmoid"
    if is_multiple and len(given) == 1 and not known(given[0]):
        separator = None if encoding.kind == TAGGER else ","
        given = tuple(given[0].split(separator))
    marks = [column_name(label).removesuffix(".0") for label in given]
    is_vector = len(marks) == len(encoding.labels) > 2 and set(marks) <= {"0", "1"}
    if encoding.activation == "sigmoid" and is_vector:
        given = tuple(
            name for name, mark in zip(encoding.labels, marks, strict=True) if mark == "1"
        )
    for label in given:
        if not known(label):
            raise InputError(
                f"{example.place}: the model has no label {label!r}. Its labels are "
                f"{listed(encoding.labels)}. Give their names or their numbers."
            )
    if encoding.kind == TAGGER and len(given) != len(example.words):
        raise InputError(
            f"{example.place}: it has {len(example.words)} words and {len(given)} tags. Give "
            "tokens and ner_tags as lists of one length."
        )
    if not is_multiple and len(given) != 1:
        raise InputError(f"{example.place}: it has {len(given)} labels, and the model gives one.")
    return replace(example, labels=tuple(known(label) or label for label in given))
