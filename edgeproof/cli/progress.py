"""A line for each step, and a bar for one that counts its work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.text import Text

from edgeproof.process.count import Counted
from edgeproof.text.names import safe_name


@contextmanager
def shown_progress(quiet: bool) -> Iterator[Callable[[str, str, str], None] | None]:
    if quiet:
        yield None
        return
    console = Console(stderr=True, soft_wrap=True)
    started = time.monotonic()
    label, count = (
        TextColumn(f"{{task.{key}}}", markup=False) for key in ("description", "fields[count]")
    )
    bars: dict[tuple[str, str], TaskID] = {}
    with Progress(
        SpinnerColumn(),
        label,
        BarColumn(),
        count,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as live:

        def show(model: str, recipe: str, step: str) -> None:
            text = f"{safe_name(model)} {recipe}: {step}"
            bar = bars.get((model, recipe))
            if bar is None or not isinstance(step, Counted):
                console.print(Text(f"{time.monotonic() - started:5.0f} s  {text}"))
                if bar is not None:
                    live.remove_task(bar)
                bar = bars[model, recipe] = live.add_task(text, total=None, count="")
            if isinstance(step, Counted):
                counted = f"{step.done} of {step.total}"
                live.update(bar, completed=step.done, total=step.total, count=counted)

        yield show
