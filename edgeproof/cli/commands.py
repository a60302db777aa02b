"""Commands and their options."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import edgeproof
from edgeproof.cli import display, sweep
from edgeproof.cli.options import (
    TARGET_HELP,
    AnswerColumn,
    Base,
    Device,
    Force,
    Gate,
    Json,
    Models,
    PipelineFile,
    PromptColumn,
    Scoring,
    Task,
    TemplateKwargs,
    Waive,
    with_job_options,
)
from edgeproof.cli.progress import shown_progress

app = typer.Typer(
    help="Convert language models for phones, browsers and servers. Publish only what passes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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
@with_job_options
def convert(
    models: Models,
    options: dict[str, Any],
    waive: Waive = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Convert models, check them, and publish what passes."""
    with shown_progress(quiet=json) as progress:
        results = edgeproof.convert(
            models, **options, waive=waive or (), force=force, progress=progress
        )
    raise typer.Exit(display.results(results, json))


app.command()(sweep.sweep)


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
    raise typer.Exit(sweep.show(results, json))


@app.command()
@with_job_options
def plan(
    pipeline: Annotated[
        list[str],
        Argument(metavar="MODEL...|PIPELINE.yaml", help="As for convert, or as for run."),
    ],
    options: dict[str, Any],
    waive: Waive = None,
    json: Json = False,
) -> None:
    """List the jobs of models or of a pipeline file, with their sizes. No weights are read."""
    planned = edgeproof.plan(pipeline, **options, waive=waive or ())
    raise typer.Exit(display.planned(planned, json))


@app.command()
def verify(
    path: Annotated[Path, Argument(help="An artifact's folder, or a model file from any tool.")],
    reference: Annotated[str, Option(metavar="MODEL", help="The model that it was made from.")],
    budget: Annotated[
        str | None, Option(help="fp32, 8bit, 4bit or task. [default: its manifest's, or 4bit]")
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

    deploy(document.read(pipeline, Pipeline), work_pool, pipeline)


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
