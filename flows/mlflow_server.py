"""`mlflow server`, tethered to the process that starts it."""

from edgeproof.flows.tether import follow_parent

if __name__ == "__main__":
    follow_parent(grace_seconds=0)
    from mlflow.cli import server

    server()
