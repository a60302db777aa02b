"""A line for each step. A long one shows how far it is: in a bar or, in a log, in more lines."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn
from rich.text import Text

from edgeproof.process.count import Counted
from edgeproof.text.names import safe_name

LOG_SECONDS = 14
"""Between a step's lines in a log."""
LEAST_SHARE = 0.02
"""Less of the work than this does not tell its pace."""


@dataclass
class Step:
    bar: TaskID
    logged: float
    paced_from: tuple[float, float]
    """A time, and the share that was done then."""
    share: float = 0

    def describe(self, share: float, now: float) -> str:
        if share < self.share:  # Its work has started again.
            self.paced_from = now, share
        self.share = share
        then, share_then = self.paced_from
        if share - share_then < LEAST_SHARE:
            return f"{share:.0%}" if share else "running"
        left = (now - then) * (1 - share) / (share - share_then)
        return f"{share:.0%}, about {f'{left / 60:.0f} min' if left > 90 else f'{left:.0f} s'} left"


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
    steps: dict[tuple[str, str], Step] = {}

    def log(text: str) -> None:
        console.print(Text(f"{time.monotonic() - started:5.0f} s  {text}"))

    log("starting")
    with Progress(
        SpinnerColumn(),
        label,
        BarColumn(),
        count,
        console=console,
        transient=True,
        disable=not console.is_terminal,
    ) as live:

        def show(model: str, recipe: str, name: str) -> None:
            text = f"{safe_name(model)} {recipe}: {name}"
            now = time.monotonic()
            step = steps.get((model, recipe))
            if step is None or not isinstance(name, Counted):
                log(text)
                if step:
                    live.remove_task(step.bar)
                bar = live.add_task(text, total=None, count="")
                step = steps[model, recipe] = Step(bar, logged=now, paced_from=(now, 0))
            if not isinstance(name, Counted):
                return
            described = step.describe(name.share, now)
            if name.share:
                live.update(step.bar, completed=name.share, total=1, count=described)
            if not console.is_terminal and now - step.logged >= LOG_SECONDS:
                log(f"{text}, {described}")
                step.logged = now

        yield show
