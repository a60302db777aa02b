"""Look at a run from outside: its processes, and what it stored in Prefect and MLflow."""

import os
import sqlite3
import time
import uuid
from contextlib import closing, suppress

import psutil

MARK = "EDGEPROOF_TEST_FAMILY"


def eventually(condition, seconds=900, step=0.1):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(step)
    return value


class Family:
    """The processes started with this environment, orphans included."""

    def __init__(self, **variables):
        self.mark = uuid.uuid4().hex
        self.environment = (
            os.environ | {k: str(v) for k, v in variables.items()} | {MARK: self.mark}
        )

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get(MARK) == self.mark:
                    found.append(process)
        return found

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()


def stages_among(processes):
    """The forked children that are running a stage."""
    found = []
    for process in processes:
        with suppress(psutil.Error):
            line = [process, *process.parents()[:2]]  # Below the launcher and a supervisor.
            if all("edgeproof.process.launcher" in p.cmdline() for p in line) and len(line) == 3:
                found.append(process)
    return found


def prefect_rows(home, query, *values):
    with closing(sqlite3.connect(home / "prefect/prefect.db", timeout=60)) as database:
        return database.execute(query, values).fetchall()


def task_states(home, flow_run_name):
    query = (
        "select t.name, t.state_name from task_run t join flow_run f on t.flow_run_id = f.id "
        "where f.name = ?"
    )
    return dict(prefect_rows(home, query, flow_run_name))


def mlflow_runs(home, tag, value):
    """The parent run that has this tag, and its children by name."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{home}/mlflow/mlflow.db")
    experiment = [client.get_experiment_by_name("edgeproof").experiment_id]
    (parent,) = client.search_runs(experiment, f"tags.`{tag}` = '{value}'")
    children = client.search_runs(experiment, f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    return parent, {child.info.run_name: child for child in children}
