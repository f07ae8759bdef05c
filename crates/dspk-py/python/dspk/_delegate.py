"""Method calls from a forked process, which cannot use a device, executed in a new interpreter.

`multiprocessing` is not used to start it: that would import `__main__` again, which fails in a script written for fork.
"""

import os
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any


class _Delegate:
    """A child interpreter that caches a copy of each target. It exits when this process does."""

    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            descriptor = child_connection.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve_calls; serve_calls({descriptor})"],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            )
        self._lock = threading.Lock()
        # Referenced so that no other object reuses their ids.
        self._sent_targets: dict[int, object] = {}

    def call_method(self, target: object, method_name: str, arguments: tuple[Any, ...]) -> Any:
        with self._lock:
            new_target = None if id(target) in self._sent_targets else target
            try:
                self._connection.send((id(target), new_target, method_name, arguments))
                result, error = self._connection.recv()
            except (EOFError, ConnectionError):
                exit_code = self._process.wait()
                raise RuntimeError(f"the subprocess that runs dspk for this fork exited with {exit_code}") from None
            if error is not None:
                raise error
            self._sent_targets[id(target)] = target
        return result


_delegates_by_process_id: dict[int, _Delegate] = {}


def call_in_subprocess(target: object, method_name: str, *arguments: Any) -> Any:
    """Returns `target.method_name(*arguments)`. `target` is pickled once, so it must not change between calls."""
    delegate = _delegates_by_process_id.get(os.getpid()) or _delegates_by_process_id.setdefault(
        os.getpid(), _Delegate()
    )
    return delegate.call_method(target, method_name, arguments)


def serve_calls(descriptor: int) -> None:
    """The main loop of the child interpreter."""
    connection, targets = Connection(descriptor), {}
    while True:
        try:
            target_id, new_target, method_name, arguments = connection.recv()
            if new_target is not None:
                targets[target_id] = new_target
            connection.send((getattr(targets[target_id], method_name)(*arguments), None))
        except (EOFError, ConnectionError):
            return
        except Exception as error:  # noqa: BLE001
            connection.send((None, error))
