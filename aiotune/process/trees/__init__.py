"""A worker and all its descendants, as each system lets us hold on to them.

Supervisors import these modules, so they keep to what loads in a few milliseconds.
"""

import os
import sys

from aiotune.process.trees.tree import Tree as Tree

PORTABLE_VARIABLE = "AIOTUNE_PORTABLE_TREE"
"""If set, Linux uses the way of macOS, so that it can be tested."""


def is_portable() -> bool:
    if sys.platform == "linux":
        return bool(os.environ.get(PORTABLE_VARIABLE))
    return sys.platform != "win32"


def kind() -> type[Tree]:
    if sys.platform == "win32":
        from aiotune.process.trees.windows import WindowsTree

        return WindowsTree
    if is_portable():
        from aiotune.process.trees.portable import PortableTree

        return PortableTree
    from aiotune.process.trees.linux import LinuxTree

    return LinuxTree
