"""Locks that a forked child can use."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A fork waits for it, as the thread that holds it would not be there in the child to finish."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# Held from a term to its plan, and while a back end prepares.
compiling, preparing = fork_safe_lock(), fork_safe_lock()
