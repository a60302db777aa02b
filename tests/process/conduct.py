"""The function that the tests call in a child, and the ways in which it can behave."""

import json
import os
import resource
import subprocess
import sys
import time

from edgeproof.errors import InputError
from edgeproof.records.base import Record

FUNCTION = f"{__name__}:behave"
IMPORTER = os.getpid()


class Conduct(Record):
    hold_mb: int = 0
    grandchildren: tuple[str, ...] = ()
    end: str = "return"
    signal: int = 0


def behave(argument, folder):
    conduct = Conduct.model_validate_json(argument)
    held = b"x" * conduct.hold_mb * 10**6
    for kind in conduct.grandchildren:
        if kind.endswith("orphan"):
            subprocess.run("sleep 900 &", shell=True, start_new_session=kind == "detached orphan")
        else:
            how = {"group": {"process_group": 0}, "session": {"start_new_session": True}}[kind]
            subprocess.Popen("sleep 900; true", shell=True, **how)
    print("said by Python")
    os.write(2, b"said by native code\n")
    seen = {"pid": os.getpid(), "importer": IMPORTER, "cwd": os.getcwd(), "held": len(held)}
    (folder / "partial").write_text(json.dumps(seen | {"colour": os.environ.get("COLOUR")}))
    (folder / "partial").rename(folder / "seen.json")
    if conduct.signal:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), conduct.signal)
    match conduct.end:
        case "hang":
            time.sleep(900)
        case "refuse":
            raise InputError("not this model")
        case "raise":
            raise KeyError("lost")
        case "sys.exit":
            sys.exit(3)
        case "exit":
            os._exit(3)
