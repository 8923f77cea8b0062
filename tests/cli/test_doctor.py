"""What `aiotune doctor` says of XGBoost's two distributions."""

import pytest

from aiotune.cli import doctor


def diagnose(monkeypatch, installed, *, imports):
    monkeypatch.setattr(doctor, "_version", installed.get)
    if not imports:
        monkeypatch.setenv("PYTHONPATH", ".")
        with open("xgboost.py", "w") as module:
            module.write("raise ImportError('its files are gone')")
    return doctor._xgboost()


@pytest.mark.parametrize("name", ["xgboost", "xgboost-cpu"])
def test_a_broken_xgboost_is_mended_by_the_distribution_that_is_installed(monkeypatch, name):
    finding = diagnose(monkeypatch, {name: "3.0"}, imports=False)
    assert finding.required and finding.detail.endswith("its files are gone")
    assert finding.fix.endswith(f"--force-reinstall --no-deps {name}")


@pytest.mark.parametrize("imports", [True, False])
def test_a_clash_is_explained_and_fails_only_if_the_import_does(monkeypatch, imports):
    finding = diagnose(monkeypatch, {"xgboost": "3.0", "xgboost-cpu": "3.1"}, imports=imports)
    assert "xgboost 3.0 and xgboost-cpu 3.1 are both installed" in finding.detail
    assert (finding.ok, finding.required) == (
        False,
        not imports,
    ) and "uninstall both" in finding.fix
