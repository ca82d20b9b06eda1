"""An `isinstance` check for classes from optional libraries that does not import those libraries."""

import sys


def is_named_instance(value: object, *qualified_names: str) -> bool:
    """Return whether `value` is an instance of a class in `qualified_names` whose module is already imported."""
    for qualified_name in qualified_names:
        module_name, _, class_name = qualified_name.rpartition(".")
        if isinstance(value, getattr(sys.modules.get(module_name), class_name, ())):
            return True
    return False
