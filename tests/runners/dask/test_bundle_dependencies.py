import json
import shutil
from pathlib import Path

import pytest

from aiotune.runners.dask.bundle import read_plan
from tests.helpers import python, write

PACK = """
    import json, pathlib, sys, aiotune as at
    from aiotune.runners.dask import bundle

    def cost(k):
        import plugins.h
        return plugins.h.f() + len(open(f"data/{k}.txt").read())

    task = at.Objective(cost, {"k": ["a"]})
    if sys.argv[1] == "command":
        words = [sys.executable, "{here}/run.py", "{k}"]
        task = at.Command(words, space={"k": ["a"]}, metric="json", name="cost")
    pathlib.Path("../packed").write_bytes(bundle.pack([task]))
    print(json.dumps(task.plan().fingerprint))
"""
PLAN = """
    import os, pathlib, pickle, sys
    from aiotune.runners.dask import bundle

    packed = pathlib.Path("packed").read_bytes()
    payload, root = bundle.unpack(packed, pathlib.Path("copy").absolute())
    file = os.path.abspath("plan")
    os.chdir(payload.folder)
    sys.path[:0] = payload.path
    pickle.loads(payload.pickled).plan("cost", root, file)
"""


@pytest.mark.parametrize("kind", ["objective", "command"])
def test_a_worker_gets_what_the_code_imports_and_reads_and_the_same_fingerprint(kind):
    for folder in ("project/plugins", "project/data"):
        Path(folder).mkdir(parents=True)
    write("project/plugins/__init__.py", "")
    write(
        "project/plugins/h.py",
        "from pathlib import Path\ndef f(): return Path(__file__).with_suffix('.txt').read_text()",
    )
    write("project/plugins/h.txt", "1")
    write("project/data/a.txt", "2")
    write("project/run.py", "from plugins.h import f")
    packed = python(write("project/main.py", PACK).name, kind, cwd="project")
    assert packed.stderr == ""
    shutil.rmtree("project")
    assert python(write("worker.py", PLAN)).stderr == ""
    assert read_plan(Path("plan"), {}).fingerprint == json.loads(packed.stdout)
    assert "h.txt" in [path.name for path in Path("copy").rglob("*")]
