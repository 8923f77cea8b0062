"""The package's lazy imports."""

import pytest

import aiotune as at
from tests.helpers import python


def test_the_public_names_are_those_listed():
    assert [getattr(at, name).__name__ for name in at.__all__] == at.__all__
    assert sorted(" ".join(at._MODULES.values()).split()) == sorted(at.__all__)
    with pytest.raises(AttributeError):
        at.Tune  # noqa: B018


def test_importing_the_package_imports_nothing_else():
    code = "import sys; before = {*sys.modules}; import aiotune; print({*sys.modules} - before)"
    assert python("-c", code).stdout == "{'aiotune'}\n"
