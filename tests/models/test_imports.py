"""What the host imports. import-linter cannot tell an import in a function from one at the top."""

import os
from pathlib import Path

import pytest

from aiotune.models.backend.link import link_objects
from aiotune.models.runtime import c_interface
from tests.helpers import python, write


def test_the_hosts_modules_import_no_package_of_the_extra():
    script = """
        import sys

        import aiotune.models.tuning.board_harness
        import aiotune.models.tvm.database
        import aiotune.models.tvm.vm

        print(*{"tvm", "tvm_ffi", "onnx", "onnx_ir", "onnxruntime", "torch"} & sys.modules.keys())
    """
    done = python(write("script.py", script))
    assert (done.stdout, done.stderr) == ("\n", "")


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="loads code from memory files")
def test_a_loaded_librarys_name_means_its_own_file_until_it_is_unloaded():
    """Importing TVM makes a backtrace, which maps every loaded library by its name."""
    link_objects([Path(write("empty.c", "int unused;"))], ["cc"], Path("empty.so"))
    code = Path("empty.so").read_bytes()
    library = c_interface.load_code(code)
    with open("other", "wb"):  # It would take a descriptor that was closed.
        assert Path(library._name).read_bytes() == code
    c_interface.unload(library)
    assert not Path(library._name).exists()
