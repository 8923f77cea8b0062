"""What `tuned` takes for a task with workloads."""

import pytest

import aiotune as at


def test_a_result_or_a_folder_is_told_to_give_its_dispatcher():
    task = at.Function(
        lambda n, k: n, {"k": [1]}, name="echo", workloads=[{"n": 1}], args=lambda rng, n: (n,)
    )
    for choice in (at.tune_sync(task, trials=1, confirm=False), "records"):
        with pytest.raises(at.InputError, match=r"as in result\.dispatch\('echo'\)"):
            task.tuned(choice)
    assert task.tuned({"k": 1})(5) == 5
