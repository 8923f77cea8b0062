import json
import pickle
import shutil
from pathlib import Path

from tests.helpers import python, write

PACK = """
    import json, pathlib, aiotune as at
    from aiotune.runners.dask import bundle

    def cost(k):
        import plugins.h
        return plugins.h.f() + len(open(f"data/{k}.txt").read())

    task = at.Objective(cost, {"k": ["a"]})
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


def test_a_worker_gets_what_a_function_imports_and_reads_and_the_same_fingerprint():
    for folder in ("project/plugins", "project/data"):
        Path(folder).mkdir(parents=True)
    write("project/plugins/__init__.py", "")
    write(
        "project/plugins/h.py",
        "from pathlib import Path\ndef f(): return Path(__file__).with_suffix('.txt').read_text()",
    )
    write("project/plugins/h.txt", "1")
    write("project/data/a.txt", "2")
    packed = python(write("project/main.py", PACK).name, cwd="project")
    assert packed.stderr == ""
    shutil.rmtree("project")
    assert python(write("worker.py", PLAN)).stderr == ""
    assert pickle.loads(Path("plan").read_bytes()).fingerprint == json.loads(packed.stdout)
    assert sorted(path.name for path in Path("copy").rglob("*.txt")) == ["a.txt", "h.txt"]
