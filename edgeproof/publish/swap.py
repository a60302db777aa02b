"""Exchange two folders in one step, which the standard library cannot do."""

import ctypes
import errno
import os
import sys
from pathlib import Path

AT_FDCWD = -100
EXCHANGE = 2  # RENAME_EXCHANGE on Linux, and RENAME_SWAP on macOS.


def exchange(one: Path, other: Path) -> bool:
    """Returns False, having done nothing, where the system or the file system cannot."""
    if os.name != "posix":
        return False
    libc = ctypes.CDLL(None, use_errno=True)
    if sys.platform == "darwin":
        status = libc.renamex_np(bytes(one), bytes(other), EXCHANGE)
    elif hasattr(libc, "renameat2"):
        status = libc.renameat2(AT_FDCWD, bytes(one), AT_FDCWD, bytes(other), EXCHANGE)
    else:
        return False
    code = ctypes.get_errno()
    if status and code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        raise OSError(code, os.strerror(code), str(other))
    return not status
