"""Publish FOLDER to TARGET. Given a file's name too, die by SIGKILL once it has been copied."""

import os
import shutil
import signal
import sys
from pathlib import Path

from edgeproof.config.target import Target
from edgeproof.publish.release import publish

folder, target, *fatal = sys.argv[1:]
copy = shutil.copyfile


def copy_then_die(source, destination):
    copy(source, destination)
    if Path(source).name in fatal:
        os.kill(os.getpid(), signal.SIGKILL)


shutil.copyfile = copy_then_die
publish(Path(folder), Target(to=target))
