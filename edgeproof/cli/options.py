"""The options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Models = Annotated[list[str], Argument(metavar="MODEL...", help="Hub id[@revision], or folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON list, and no progress.")]
PipelineFile = Annotated[Path, Argument(metavar="PIPELINE.yaml")]
Force = Annotated[
    bool, Option("--force", help="Make cached stages again, and publish what was rolled back.")
]
Base = Annotated[
    str | None, Option(metavar="MODEL", help="An adapter's full-precision base: Hub id or folder.")
]
TemplateKwargs = Annotated[
    str | None,
    Option(metavar="JSON", help='As in training, such as {"enable_thinking": false}.'),
]
Device = Annotated[
    str | None,
    Option(
        help="Where to calibrate, quantise and run the original: auto, cpu, mps, cuda or cuda:N. "
        "Files are checked in their own runtime. [default: auto]"
    ),
]
Waive = Annotated[
    list[str] | None,
    Option(metavar="PROGRAM", help="Pass a file that could not be run in this: node or browser."),
]
DATA_HELP = "A JSONL, JSON, CSV, Parquet or text file"
Task = Annotated[Path | None, Option(help=f"{DATA_HELP} of rows to answer.")]
Scoring = Annotated[
    str | None,
    Option(help="whole, exact, json, contains, chrf, or your own FILE.py:NAME. [default: whole]"),
]
PromptColumn = Annotated[
    list[str] | None, Option(metavar="NAME", help="A column of the rows' prompt; repeatable.")
]
AnswerColumn = Annotated[
    str | None, Option(metavar="NAME", help="The column of their right answers, or none.")
]
Gate = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="Set a limit, such as min_task_score=0.9; repeatable."),
]
TARGET_HELP = "A folder, s3://bucket/prefix or hf://owner/repo."


KEYWORDS = {"recipe": "recipes", "gate": "gates"}
"""The Python API's names for options, where they differ."""


def _job_options(
    recipe: Annotated[
        list[str] | None, Option(help="A name or a file; repeatable. [default: xnnpack-8da8w]")
    ] = None,
    context: Annotated[int | None, Option(help="Tokens that it can hold. [default: 2048]")] = None,
    to: Annotated[list[str] | None, Option(metavar="TARGET", help=TARGET_HELP)] = None,
    budget: Annotated[
        str | None,
        Option(help="The limits to meet: fp32, fp16, 8bit, 4bit or task. [default: the recipe's]"),
    ] = None,
    max_kl: Annotated[float | None, Option(help="4-bit: the smallest file within this KL.")] = None,
    max_size: Annotated[
        float | None, Option(metavar="MB", help="The lowest KL within this download.")
    ] = None,
    calibration: Annotated[Path | None, Option(help=f"{DATA_HELP} to calibrate on.")] = None,
    vocabulary: Annotated[
        str | None,
        Option(metavar="N|auto", help="Keep this many tokens, or what pays. Their ids change."),
    ] = None,
    languages: Annotated[
        list[str] | None, Option(metavar="en,fr", help="Whose tokens to keep. [default: en]")
    ] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Set any key of the recipe; repeatable."),
    ] = None,
    attempts: Annotated[
        int | None,
        Option(metavar="N", help="More files to try, to mend a failed gate. [default: 3]"),
    ] = None,
    evaluation: Annotated[Path | None, Option(help=f"{DATA_HELP} to report KL on.")] = None,
    name: Annotated[str | None, Option(help="The model's name in targets and MLflow.")] = None,
    task: Task = None,
    scoring: Scoring = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    gate: Gate = None,
    base: Base = None,
    chat_template_kwargs: TemplateKwargs = None,
    device: Device = None,
) -> None:
    """Its signature is the options that say what a job is."""


def with_job_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command with those options, in place of its parameter `options`.

    That parameter gets the ones that were given, as keywords of the Python API. Where the command
    has a parameter of an option's name, it keeps its own.
    """
    own = inspect.signature(command).parameters
    shared = inspect.signature(_job_options).parameters
    added = [parameter for name, parameter in shared.items() if name not in own]

    @wraps(command)
    def wrapper(**given: Any) -> None:
        values = {KEYWORDS.get(each.name, each.name): given.pop(each.name) for each in added}
        options = {key: value for key, value in values.items() if value not in (None, [])}
        command(options=options, **given)

    parameters = []
    for name, parameter in own.items():
        parameters += added if name == "options" else [parameter]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
