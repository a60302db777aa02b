"""Record outcomes, and read them back."""


def record(tracker, *outcomes):
    parent = tracker.start("nightly", {"trigger": "test"})
    runs = []
    for each in outcomes:
        runs.append(tracker.start_job(parent, each.job))
        tracker.finish_job(runs[-1], each)
    tracker.finish(parent, outcomes)
    return [tracker.client.get_run(run_id) for run_id in (parent, *runs)]


def files_of(tracker, run, path=None):
    return {file.path for file in tracker.client.list_artifacts(run.info.run_id, path)}


def versions_of(tracker, name):
    return tracker.client.search_model_versions(f"name = '{name}'")
