"""The guard for the first use of a `lazy import`, which may occur on any thread and at any time."""

import errno
import logging  # noqa: F401  # see `os.register_at_fork` below
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .._types.exceptions import BusyError
from .descriptors import is_descriptor_shortage
from .locks import create_lock
from .per_process import PerProcess

_import_lock = PerProcess(create_lock)  # held during a guarded import, and during a fork


@contextmanager
def guard_import() -> Iterator[None]:
    """Serialize the imports in the `with` block with other guarded imports, and with `os.fork`.

    A child that is forked during an import inherits locked module locks, and deadlocks when it imports those modules.

    Raises:
        BusyError: No file descriptor is free to read a module. The import can be repeated.
    """
    with _import_lock.get():
        previous_names = set(sys.modules)
        try:
            yield
        except (OSError, ImportError) as error:
            # For an extension module, the error number is only in the message of an ImportError.
            if is_descriptor_shortage(error) or os.strerror(errno.EMFILE) in str(error):
                _remove_orphaned_modules(previous_names)
                raise BusyError(
                    "No file descriptor is free to import a module; retry later, or increase ulimit -n"
                ) from None
            raise


def _remove_orphaned_modules(previous_names: set[str]) -> None:
    """Remove the submodules of each package whose import has failed from `sys.modules`, except `previous_names`.

    Otherwise the next import of the package would reuse them, and would not bind them as its attributes.
    """
    for name in sorted(sys.modules.copy().keys() - previous_names):  # a package sorts before its submodules
        package_name = name.rpartition(".")[0]
        if package_name and package_name not in sys.modules:
            sys.modules.pop(name, None)


if hasattr(os, "register_at_fork"):
    # `before` hooks run in reverse order of registration. This hook must run before the hook of `logging`, which
    # acquires a lock that an import needs for `logging.getLogger`.
    os.register_at_fork(
        before=lambda: _import_lock.get().acquire(), after_in_parent=lambda: _import_lock.get().release()
    )
