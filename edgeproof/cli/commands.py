"""Commands and their options."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import edgeproof
from edgeproof.cli import display
from edgeproof.cli.progress import shown_progress

app = typer.Typer(
    help="Convert language models for phones, browsers and servers. Publish only what passes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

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
        help="Where to calibrate, tune and run the original: auto, cpu, mps, cuda or cuda:N. "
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


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("edgeproof"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def convert(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Hub id[@revision], or folder.")
    ],
    recipe: Annotated[
        list[str] | None, Option(help="A name or a file; repeatable. [default: xnnpack-8da8w]")
    ] = None,
    context: Annotated[int | None, Option(help="Tokens that it can hold. [default: 2048]")] = None,
    to: Annotated[list[str] | None, Option(metavar="TARGET", help=TARGET_HELP)] = None,
    max_kl: Annotated[float | None, Option(help="4-bit: the smallest file within this KL.")] = None,
    max_size: Annotated[
        float | None, Option(metavar="MB", help="4-bit: the lowest KL within this size.")
    ] = None,
    calibration: Annotated[Path | None, Option(help=f"{DATA_HELP} to calibrate on.")] = None,
    tune_minutes: Annotated[
        float | None,
        Option(metavar="M", help="The most time for tuning; 0 for none. [default: 10]"),
    ] = None,
    vocabulary: Annotated[
        int | None, Option(metavar="N", help="Keep this many tokens. Their ids change.")
    ] = None,
    languages: Annotated[
        list[str] | None, Option(metavar="en,fr", help="Whose tokens to keep. [default: en]")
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
    waive: Waive = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Convert models, check them, and publish what passes."""
    from edgeproof.config.pipeline import DEFAULT_RECIPE

    with shown_progress(quiet=json) as progress:
        results = edgeproof.convert(
            models,
            recipe or DEFAULT_RECIPE,
            context=context,
            to=to or (),
            max_kl=max_kl,
            max_size=max_size,
            calibration=calibration,
            tune_minutes=tune_minutes,
            vocabulary=vocabulary,
            languages=languages or None,
            evaluation=evaluation,
            name=name,
            task=task,
            scoring=scoring,
            prompt_column=prompt_column or (),
            answer_column=answer_column,
            gates=gate,
            base=base,
            chat_template_kwargs=chat_template_kwargs,
            device=device,
            waive=waive or (),
            force=force,
            progress=progress,
        )
    raise typer.Exit(display.results(results, json))


@app.command()
def run(
    pipeline: PipelineFile,
    device: Device = None,
    waive: Waive = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Run a pipeline file: models × recipes."""
    with shown_progress(quiet=json) as progress:
        results = edgeproof.run(
            pipeline, device=device, waive=waive or (), force=force, progress=progress
        )
    raise typer.Exit(display.results(results, json))


@app.command()
def plan(pipeline: PipelineFile, json: Json = False) -> None:
    """Validate a pipeline file, and list its jobs."""
    raise typer.Exit(display.planned(edgeproof.plan(pipeline), json))


@app.command()
def verify(
    path: Annotated[Path, Argument(help="An artifact's folder, or a model file from any tool.")],
    reference: Annotated[str, Option(metavar="MODEL", help="The model that it was made from.")],
    budget: Annotated[
        str | None, Option(help="fp32, 8bit or 4bit. [default: its manifest's, or 4bit]")
    ] = None,
    context: Annotated[int | None, Option(help="[default: what it declares, or 2048]")] = None,
    task: Task = None,
    scoring: Scoring = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    gate: Gate = None,
    base: Base = None,
    chat_template_kwargs: TemplateKwargs = None,
    device: Device = None,
    waive: Waive = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Check an artifact against its original."""
    with shown_progress(quiet=json) as progress:
        result = edgeproof.verify(
            path,
            reference,
            budget=budget,
            context=context,
            task=task,
            scoring=scoring,
            prompt_column=prompt_column or (),
            answer_column=answer_column,
            gates=gate,
            base=base,
            chat_template_kwargs=chat_template_kwargs,
            device=device,
            waive=waive or (),
            force=force,
            progress=progress,
        )
    raise typer.Exit(display.results([result], json))


@app.command()
def compare(
    first: Path,
    second: Path,
    task: Task = None,
    scoring: Scoring = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    json: Json = False,
) -> None:
    """Set two artifacts side by side."""
    with shown_progress(quiet=json) as progress:
        found = edgeproof.compare(
            first,
            second,
            task=task,
            scoring=scoring,
            prompt_column=prompt_column or (),
            answer_column=answer_column,
            progress=progress,
        )
    display.comparison(found, json)


@app.command()
def chat(
    folder: Path,
    prompt: Annotated[str | None, Option(help="Answer this and exit.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    tools: Annotated[
        Path | None, Option(metavar="FILE", help="A JSON list of the tools that it may call.")
    ] = None,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 512,
    browser: Annotated[
        bool, Option("--browser", help="Serve a chat page for an ONNX folder.")
    ] = False,
) -> None:
    """Stream answers from an artifact."""
    from edgeproof.cli.chat import in_browser, in_terminal

    if browser and tools:
        raise edgeproof.InputError("--tools is for the terminal. Leave out --browser.")
    if browser:
        in_browser(folder, system)
    else:
        in_terminal(folder, system, prompt, tools, max_tokens)


@app.command()
def recipes() -> None:
    """List the built-in recipes."""
    from edgeproof.config.recipe import built_in

    rows = [(name, keys["budget"], keys["description"]) for name, keys in built_in().items()]
    display.table(("recipe", "budget", "makes"), rows)


@app.command()
def publish(
    folder: Path,
    to: Annotated[str, Option(metavar="TARGET", help=TARGET_HELP)],
    public: Annotated[bool, Option("--public", help="Make a new Hub repo public.")] = False,
    max_regression: Annotated[
        float | None, Option(help="Refuse a KL from its source this fraction above the live one's.")
    ] = None,
    max_task_regression: Annotated[
        float | None, Option(help="Refuse a task score this much under the live one's.")
    ] = None,
    task: Task = None,
    scoring: Scoring = None,
    prompt_column: PromptColumn = None,
    answer_column: AnswerColumn = None,
    waive: Waive = None,
    force: Annotated[
        bool, Option("--force", help="Publish what a guard of the target refuses.")
    ] = False,
) -> None:
    """Publish a folder that passed its checks."""
    from edgeproof.stages.releases import publish

    limits = {"max_regression": max_regression, "max_task_regression": max_task_regression}
    target: dict[str, object] = {"to": to, "private": not public, **limits}
    columns = {"prompt_column": prompt_column, "answer_column": answer_column}
    done = publish(
        folder, target, {"task": task, "scoring": scoring, **columns}, force, waive or ()
    )
    display.release("Published" if done.uploaded else "Already holds", done)


@app.command()
def rollback(
    target: Annotated[str, Argument(help="Where the release was published.")],
    recipe: Annotated[str | None, Option(help="Which one, where several share the place.")] = None,
    force: Annotated[bool, Option("--force", help="Restore it despite a known fault.")] = False,
) -> None:
    """Restore the previous release."""
    from edgeproof.stages.releases import roll_back

    done = roll_back(target, recipe, force)
    display.release("Restored", done)
    display.line(f"Release {done.replaced} is held back: only --force publishes it again.")


@app.command()
def releases(
    target: Annotated[str, Argument(help=TARGET_HELP)],
    recipe: Annotated[str | None, Option(help="List this one's alone.")] = None,
    json: Json = False,
) -> None:
    """List a target's releases."""
    display.releases(edgeproof.releases(target, recipe=recipe), json)


@app.command()
def up(
    pipeline: PipelineFile,
    prefect_port: int = 4200,
    mlflow_port: Annotated[int | None, Option(help="[default: 5000, or any that is free]")] = None,
) -> None:
    """Serve a pipeline, with the Prefect and MLflow UIs."""
    from edgeproof.config import document
    from edgeproof.config.pipeline import Pipeline
    from edgeproof.service.up import up

    up(document.read(pipeline, Pipeline), prefect_port, mlflow_port)


@app.command()
def deploy(
    pipeline: PipelineFile, work_pool: Annotated[str, Option(help="An existing work pool.")]
) -> None:
    """Register a pipeline on the server at PREFECT_API_URL."""
    from edgeproof.config import document
    from edgeproof.config.pipeline import Pipeline
    from edgeproof.service.deploy import deploy

    deploy(document.read(pipeline, Pipeline), work_pool)


@app.command()
def gc(
    max_age: Annotated[
        float | None, Option(metavar="DAYS", min=0, help="Remove what was unused this long.")
    ] = None,
    max_size: Annotated[
        float | None, Option(metavar="GB", min=0, help="Remove the oldest, down to this.")
    ] = None,
) -> None:
    """Free workspace space. By default, what was unused for 30 days."""
    from edgeproof.tracking.copies import copies
    from edgeproof.workspace import Workspace

    days = 30 if max_age is None and max_size is None else max_age
    workspace = Workspace.open()
    limits = days and days * 86_400, max_size and max_size * 1e9
    removed, freed = workspace.collect(*limits, copies(workspace))
    display.line(f"Removed {removed} entries, and freed {freed / 1e6:.1f} MB.")
