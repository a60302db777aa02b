"""A model server of our own, on loopback, for as long as its checks take."""

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from edgeproof.errors import RunnerError
from edgeproof.process.signals import check_not_killed
from edgeproof.process.subprocesses import Subprocess

HOST = "127.0.0.1"
INHERITED = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "TMPDIR", "TZ")
"""Other variables could change the server's settings from those that a card gives."""


class Server:
    def __init__(self, name: str, process: Subprocess, port: int) -> None:
        self.name = name
        self.process = process
        # The stage has the time limit.
        self.client = httpx.Client(base_url=f"http://{HOST}:{port}", timeout=None, trust_env=False)

    def post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        try:
            response = self.client.post(path, json=body)
        except httpx.TransportError:
            raise self._ended() from None
        if response.is_error:
            raise RunnerError(
                f"{self.name} answers HTTP {response.status_code}: {response.text[:300]}"
            )
        return dict(response.json())

    def wait_for(self, health: str) -> None:
        while self.process.alive:
            with suppress(httpx.TransportError):
                if self.client.get(health).is_success:
                    return
            time.sleep(0.05)
        raise self._ended()

    def _ended(self) -> RunnerError:
        check_not_killed(self.name, self.process.wait(5) or 0)
        return RunnerError(f"{self.name} ended: {self.process.last_lines(3)[-400:]}")


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def environment(home: Path) -> dict[str, str]:
    return {name: os.environ[name] for name in INHERITED if name in os.environ} | {
        "HOME": str(home)
    }


@contextmanager
def running(
    name: str, command: Sequence[object], settings: Mapping[str, str], port: int, health: str
) -> Iterator[Server]:
    """The server, once it is healthy. `settings` is its environment, whose HOME takes its log."""
    log = Path(settings["HOME"], "server.log")
    with Subprocess(command, log, environment=settings) as process:
        server = Server(name, process, port)
        with server.client:
            server.wait_for(health)
            yield server
