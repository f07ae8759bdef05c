"""The lock that serialises updates of an accumulator or a whitener."""

import os
import threading
from contextlib import AbstractContextManager

_lock = threading.RLock()


def get_update_lock() -> AbstractContextManager[bool]:
    return _lock


def _reset_lock() -> None:
    """The thread that owned the lock at a fork does not exist in the child, and cannot release it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_lock)
