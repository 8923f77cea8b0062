"""What the host imports. import-linter cannot tell an import in a function from one at the top."""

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
