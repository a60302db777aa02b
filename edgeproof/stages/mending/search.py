"""Make a job's file and, while a remedy may mend what fails, make it again.

The search steers by the gates that read our probes. The task, the evaluation rows and the probes
that are kept apart steer nothing: the recipe as it was given faces the first two, and after that
only the file that the search ends with faces any of them.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from edgeproof.checks.chance import is_undecided
from edgeproof.checks.task_budget import rows_needed
from edgeproof.checks.verdict import CLOSENESS, is_closeness, is_on_users_rows
from edgeproof.errors import InputError
from edgeproof.formats.remedies import Remedy
from edgeproof.outcome import Outcome
from edgeproof.records.manifest import Attempt, Check, Manifest
from edgeproof.stages.execute import needs_of, stages_to_run
from edgeproof.stages.judging import verdict_on
from edgeproof.stages.keys import with_stages
from edgeproof.stages.mending.choice import (
    allowed_share,
    can_be_mended,
    changed,
    failures,
    next_remedy,
)
from edgeproof.stages.plan import plan_job
from edgeproof.stages.records import JobPlan
from edgeproof.stages.table import KEPT_APART, LONGER_PROBES, TASK_PARITY
from edgeproof.workspace import Entry, Usage, Workspace

FOR_THE_VERDICT = ("runtime", "task", TASK_PARITY)
"""The stages that a file goes through only if the search may end with it."""
CLEAR = 1.1
"""A mended file should pass with this much to spare, since other probes give its verdict."""
SHOWN = (
    "size_mb",
    "download_mb",
    "bits_per_weight",
    "kl",
    "top1",
    "cosine",
    "label_kl",
    "task_score",
)

RunStages = Callable[[JobPlan, list[str]], Iterable[Entry]]
"""Gives the entries of these stages of a plan, in order."""
Announce = Callable[[int, str], object]
"""Called with an attempt's number and its remedy, as it starts."""


@dataclass(frozen=True)
class Made:
    """One file, and what is known of it so far."""

    plan: JobPlan
    outcome: Outcome

    @property
    def manifest(self) -> Manifest:
        assert self.outcome.manifest
        return self.outcome.manifest


@dataclass(frozen=True)
class Trial:
    remedy: Remedy | None
    made: Made | None
    refusal: str | None = None
    """Why there is no file."""


class Search:
    def __init__(
        self,
        plan: JobPlan,
        workspace: Workspace,
        run_stages: RunStages,
        announce: Announce = lambda number, remedy: None,
    ) -> None:
        self.plan = plan
        self.workspace = workspace
        self.run_stages = run_stages
        self.announce = announce
        self.entries: dict[tuple[str, str], Entry] = {}
        """By stage and key."""
        self.wanted_kl = math.inf
        """On the probes, after a failure on the user's rows. Those cannot be steered by."""

    def result(self) -> Made:
        """The file that the verdict is on: a mended one, or else the recipe's as it was given."""
        first = self._tried(self.plan)
        if _passes(first):
            first = self._completed(first)
        trials = [Trial(None, first)]
        if can_be_mended(first.manifest):
            self._mend(trials)

        chosen = self._chosen(trials)
        final = self._completed(chosen, apart=chosen is not first)
        attempts = [self._record(trial, final, trial.made is chosen) for trial in trials]
        outcome = final.outcome.but(
            manifest=final.manifest.but(attempts=tuple(attempts) if trials[1:] else ()),
            passes_task_budget=final.manifest.status == "failed" and self._passes_for_task(first),
            cached=all(entry.cached for entry in self.entries.values()),
        )
        return Made(final.plan, outcome)

    def _mend(self, trials: list[Trial]) -> None:
        """Add trials, each built on the closest so far, until one clearly passes."""
        best = trials[0].made
        assert best
        on_rows = list(filter(is_on_users_rows, failures(best.manifest.checks)))
        if on_rows:
            self.wanted_kl = _kl(best) * min(map(allowed_share, on_rows))
        spent: list[dict[str, object]] = []
        while len(trials) <= self.plan.job.attempts and self._share(best) < CLEAR:
            share = min(self._share(best), 1)
            remedy = next_remedy(best.plan.job.recipe, best.manifest, share, spent)
            if not remedy:
                return
            self.announce(len(trials) + 1, remedy.what)
            trial = self._with_remedy(best.plan, remedy)
            trials.append(trial)
            if trial.made and self._share(trial.made) > self._share(best):
                best = trial.made
            else:
                spent.append(remedy.changes)

    def _chosen(self, trials: list[Trial]) -> Made:
        """The closest file that passes all that steers, or else the first.

        The first competes too, since a file that is no closer would only be a second draw at the
        user's rows.
        """
        made = [trial.made for trial in trials if trial.made]
        return max(filter(_passes, made), key=self._share, default=made[0])

    def _with_remedy(self, plan: JobPlan, remedy: Remedy) -> Trial:
        job = plan.job.but(recipe=changed(plan.job.recipe, remedy.changes))
        try:
            mended = plan_job(job, plan.checkpoint, self.workspace)
            return Trial(
                remedy, self._tried(mended.but(as_given=plan.as_given, warnings=plan.warnings))
            )
        except InputError as error:  # What follows the first sentence may name the user's files.
            return Trial(remedy, None, f"{str(error).partition('. ')[0].rstrip('.')}.")

    def _share(self, made: Made) -> float:
        """The share of its KL that may remain, by all that steers. From 1, it passes."""
        failed = failures(_steering(made.manifest))
        if not all(map(is_closeness, failed)):
            return 0
        shares = map(allowed_share, _steering(made.manifest))
        return min([self.wanted_kl / _kl(made), *shares])

    def _tried(self, plan: JobPlan) -> Made:
        keys = {name: key for name, key in plan.stage_keys.items() if name not in FOR_THE_VERDICT}
        return decided(plan.but(stage_keys=keys), self._judged)

    def _completed(self, made: Made, apart: bool = False) -> Made:
        """The same file after every gate."""
        stages = [name for name in FOR_THE_VERDICT if name in self.plan.stages]
        if apart and self.plan.job.recipe.budget != "task":
            stages.append(KEPT_APART)
        if set(stages) <= set(made.plan.stages):
            return made
        return self._judged(with_stages(made.plan, *stages))

    def _passes_for_task(self, first: Made) -> bool:
        """Whether the recipe's own file, which failed, would pass under the budget `task`."""
        job = first.plan.job
        for_task = job.recipe.but(budget="task")
        if job.recipe.budget == "task" or for_task.default_gates != job.recipe.default_gates:
            return False
        if not job.task or first.plan.encoding:
            return False
        first = self._completed(first)
        if not first.manifest.task or first.manifest.task.rows < rows_needed(job.gates):
            return False
        failed = failures(first.manifest.checks)
        if any(is_on_users_rows(check) or check.key not in CLOSENESS for check in failed):
            return False
        plan = with_stages(first.plan.but(job=job.but(recipe=for_task)), TASK_PARITY)
        return self._judged(plan).manifest.status == "passed"

    def _judged(self, plan: JobPlan) -> Made:
        stages = plan.stage_keys.items()
        new = [name for name, key in stages if (name, key) not in self.entries]
        for entry in self.run_stages(plan, new):
            self.entries[entry.stage, entry.key] = entry
        return Made(plan, verdict_on(plan, [self.entries[each] for each in stages]))

    def _record(self, trial: Trial, final: Made, is_final: bool) -> Attempt:
        remedy = trial.remedy.what if trial.remedy else None
        made = final if is_final else trial.made
        if not made:
            assert trial.remedy
            changes = trial.remedy.changes
            return Attempt(
                remedy=remedy, changes=changes, status="error", reason=trial.refusal, metrics={}
            )
        given = self.plan.job.recipe.model_dump(mode="json")
        keys = made.plan.job.recipe.model_dump(mode="json")
        metrics = made.manifest.metrics
        return Attempt(
            remedy=remedy,
            changes={key: value for key, value in keys.items() if value != given[key]},
            status=made.manifest.status,
            reason=made.manifest.reason,
            metrics={name: metrics[name] for name in SHOWN if name in metrics},
            final=is_final,
        )


def decided(plan: JobPlan, judged: Callable[[JobPlan], Made]) -> Made:
    """The verdict on a plan, from longer probes if the first leave it to chance."""
    made = judged(plan)
    return judged(with_stages(plan, LONGER_PROBES)) if is_undecided(made.manifest) else made


class _NotMade(Exception):
    """The workspace lacks a stage."""


def recalled(plan: JobPlan, workspace: Workspace) -> Made | None:
    """The search's result, if the workspace has every stage that it goes through."""

    def missing(_: object) -> Usage:
        raise _NotMade

    def stored(plan: JobPlan, stages: list[str]) -> Iterable[Entry]:
        for stage in stages:
            key = plan.stage_keys[stage]
            if not workspace.find(stage, key, needs_of(stage, plan)):
                raise _NotMade
            yield workspace.make(stage, key, missing, needs_of(stage, plan))  # Marks it as used.

    try:
        return Search(plan, workspace, stored).result()
    except _NotMade:
        return None


def left_to_run(plan: JobPlan, workspace: Workspace) -> tuple[str, ...]:
    """The job's stages that are not cached. A file that was mended never needed its last ones."""
    stages = stages_to_run(plan, workspace)
    if stages and set(stages) <= set(FOR_THE_VERDICT):
        with suppress(InputError):  # The run reports it.
            return () if recalled(plan, workspace) else stages
    return stages


def _steering(manifest: Manifest) -> list[Check]:
    return [check for check in manifest.checks if not is_on_users_rows(check)]


def _passes(made: Made) -> bool:
    """Whether it passes all that steers. It need not reach `wanted_kl`, which is a guess."""
    return not failures(_steering(made.manifest))


def _kl(made: Made) -> float:
    """On the first probes, which every attempt reads."""
    return made.manifest.distance or 1e-12
