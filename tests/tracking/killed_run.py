"""Open a parent run and a child, print their ids, and die without closing them."""

import json
import os
import signal

from edgeproof.config.pipeline import Pipeline
from edgeproof.tracking.runs import Tracker
from edgeproof.workspace import Workspace

tracker = Tracker(Workspace.open())
parent = tracker.start("killed", {})
child = tracker.start_job(parent, Pipeline(models="acme/tiny").jobs()[0])
print(json.dumps([parent, child]), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
