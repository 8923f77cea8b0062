"""Whatever a function can reach outdates its records when edited, and nothing else does."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import aiotune as at
from tests.helpers import WINDOWS, python, write

# Each project is a script that defines `cost(k)`, and other files. EDIT marks what is changed.
COST = "def cost(k): return "
VALUE = "def a(): return EDIT\n"
READ = "def cost(k):\n"
REACHED = {
    "getattr": ("import h\n" + COST + "getattr(h, k)()", {"h.py": VALUE}),
    "vars": ("import h\n" + COST + "vars(h)[k]()", {"h.py": VALUE}),
    "module dict": ("import h\n" + COST + "h.__dict__[k]()", {"h.py": VALUE}),
    "globals": ("from h import cost", {"h.py": VALUE + COST + "globals()[k]()"}),
    "eval": ("from h import cost", {"h.py": VALUE + COST + "eval(k + '()')"}),
    "eval through a module": (
        "from h import cost",
        {"h.py": "import g\n" + COST + "eval(f'g.{k}()')", "g.py": VALUE},
    ),
    "exec of an import": (COST + "exec('from h import a; a()')", {"h.py": VALUE}),
    "sys.modules": ("import sys, h\n" + COST + "sys.modules['h'].a()", {"h.py": VALUE}),
    "own entry in sys.modules": (
        "from h import cost",
        {"h.py": "import sys\n" + VALUE + COST + "getattr(sys.modules[__name__], k)()"},
    ),
    "import_module of a knob": (
        "import importlib\n" + COST + "importlib.import_module(k).a()",
        {"a.py": VALUE},
    ),
    "import_module of a pattern": (
        "from importlib import import_module\n" + COST + "import_module(f'p.v{len(k)}').a()",
        {"p/__init__.py": "", "p/v1.py": VALUE},
    ),
    "__import__": (COST + "__import__('h').a()", {"h.py": VALUE}),
    "run_path": (
        "import runpy\n" + COST + "runpy.run_path('x/s.py')['a']()",
        {"x/s.py": "from h import a", "h.py": VALUE},
    ),
    "module as an argument": (
        "import h\ndef use(m): return m.a()\n" + COST + "use(h)",
        {"h.py": VALUE},
    ),
    "module in a dict": ("import h\nALL = {'a': h}\n" + COST + "ALL[k].a()", {"h.py": VALUE}),
    "module in a set": ("import h\nALL = {h}\n" + COST + "[*ALL][0].a()", {"h.py": VALUE}),
    "module as a default": ("import h\ndef cost(k, m=h): return m.a()", {"h.py": VALUE}),
    "module under another name": ("import h\n" + READ + " m = h\n return m.a()", {"h.py": VALUE}),
    "module loaded from a file": (
        "import importlib.util as u\ns = u.spec_from_file_location('m', 'x/m.py')\n"
        "m = u.module_from_spec(s)\ns.loader.exec_module(m)\n" + COST + "getattr(m, k)()",
        {"x/m.py": VALUE},
    ),
    "import inside": (READ + " import h\n return h.a()", {"h.py": VALUE}),
    "import inside, of an import": (
        READ + " from h import b\n return b()",
        {"h.py": "from g import *\ndef b(): return a()", "g.py": VALUE},
    ),
    "relative import inside": (
        "from p.q.h import cost",
        {
            "p/__init__.py": "",
            "p/q/h.py": READ + " from .. import g\n return g.a()",
            "p/g.py": VALUE,
        },
    ),
    "import from an added path": (
        "import sys\n" + READ + " sys.path.insert(0, 'lib')\n import h\n return h.a()",
        {"lib/h.py": VALUE},
    ),
    "module __getattr__": (
        "import h\n" + COST + "h.size",
        {"h.py": "def __getattr__(name):\n if name == 'size': return EDIT\n raise AttributeError"},
    ),
    "lazy submodule": (
        "import p\n" + COST + "p.g.a()",
        {
            "p/__init__.py": "import importlib\n"
            "def __getattr__(name):\n"
            " if name != 'g': raise AttributeError\n"
            " return importlib.import_module('.' + name, __name__)",
            "p/g.py": VALUE,
        },
    ),
    "singledispatch": (
        "import functools, numbers\n@functools.singledispatch\ndef cost(k): return 0\n"
        "@cost.register\ndef _(k: str): return EDIT\n"
        "@cost.register\ndef _(k: numbers.Real): return 0",
        {},
    ),
    "singledispatchmethod": (
        "import functools\nclass C:\n @functools.singledispatchmethod\n def f(self, k): return 0\n"
        " @f.register(str)\n def _(self, k): return EDIT\n def _(self): pass\n" + COST + "C().f(k)",
        {},
    ),
    "attribute of a function": (COST + "cost.scale\ncost.scale = EDIT", {}),
    "attribute of a cached function": (
        "import functools\n@functools.cache\n" + COST + "cost.scale\ncost.scale = EDIT",
        {},
    ),
    "state of a decorator": (
        "import functools\nclass Scaled:\n"
        " def __init__(self, f, by): functools.update_wrapper(self, f); self.by = by\n"
        " def __get__(self, *_): return self\n"
        " def __call__(self, k): return self.by\n"
        "cost = Scaled(lambda k: 1, EDIT)",
        {},
    ),
    "global with two underscores": ("__SCALE = EDIT\n" + COST + "__SCALE", {}),
    "metaclass": (
        "class M(type):\n all = set()\n def a(cls): return EDIT\n"
        "class C(metaclass=M): pass\nM.all.add(C)\n" + COST + "C.a()",
        {},
    ),
    "subclasses": (
        "class B: pass\nclass C(B): size = EDIT\n" + COST + "B.__subclasses__()[0].size",
        {},
    ),
    "class made by a library": (
        "import abc\nC = abc.ABCMeta('C', (), {'x': EDIT})\n" + COST + "C().x",
        {},
    ),
    "object that cannot be pickled": (
        "import h\n" + COST + "h.LAYOUT.size",
        {"h.py": "import struct\nLAYOUT = struct.Struct('EDITi')"},
    ),
    "file by name": (COST + "open('d.txt').read()", {"d.txt": "EDIT"}),
    "file by a knob": (COST + "open(f'data/{k}.txt').read()", {"data/a.txt": "EDIT"}),
    "file by a pattern": (COST + "open('data/%d.txt' % len(k)).read()", {"data/1.txt": "EDIT"}),
    "file beside a module": (
        "from p.h import cost",
        {
            "p/h.py": "import os\nHERE = os.path.dirname(os.path.abspath(__file__))\n"
            + COST
            + "open(os.path.join(HERE, 'data', 'd.txt')).read()",
            "p/data/d.txt": "EDIT",
        },
    ),
    "file whose path is held": (
        "from pathlib import Path\nDATA = Path(__file__).resolve().parent / 'd.txt'\n"
        + COST
        + "DATA.read_text()",
        {"d.txt": "EDIT"},
    ),
    "file of an object": (
        "class Log:\n def __init__(self): self.path = 'log'\n"
        " def add(self): open(self.path, 'a').write('x')\n"
        "class Cost:\n def __init__(self): self.path, self.log = 'd.txt', Log()\n"
        " def __call__(self, k): return self.log.add(), open(self.path).read()\ncost = Cost()",
        {"d.txt": "EDIT"},
    ),
    "file given to a partial": (
        "import functools\ndef f(path, k): return open(path).read()\n"
        "cost = functools.partial(f, 'd.txt')",
        {"d.txt": "EDIT"},
    ),
    "file read as a module loads": (
        READ + " import h\n return h.TABLE",
        {
            "h.py": "from pathlib import Path\n"
            "TABLE = Path(__file__).with_suffix('.txt').read_text()",
            "h.txt": "EDIT",
        },
    ),
    "resource of a package": (
        "from p import cost",
        {
            "p/__init__.py": "from importlib.resources import files\n"
            + COST
            + "(files('p') / 'd.txt').read_text()",
            "p/d.txt": "EDIT",
        },
    ),
    "resource of another package": (
        "import pkgutil\n" + COST + "pkgutil.get_data('p', 'd.txt')",
        {"p/__init__.py": "", "p/d.txt": "EDIT"},
    ),
    "file read beside others of its kind that are written": (
        "import json, os\n" + READ + " with open(f'{os.getpid()}.txt', 'w') as file:\n"
        "  json.dump({'from': 'd.txt'}, file)\n return open('d.txt').read()",
        {"d.txt": "EDIT"},
    ),
    "import of a script that it runs": (
        "import subprocess, sys\n" + COST + "subprocess.run([sys.executable, '-SB', 's.py'])",
        {"s.py": "import h", "h.py": "print(end='' * EDIT)"},
    ),
    "state that pickling drops": (
        "import h\n" + COST + "h.c.x",
        {"h.py": "class C:\n def __getstate__(self): return {}\nc = C()\nc.x = EDIT"},
    ),
    "weak registry": (
        "import h\n" + COST + "h.ALL[k]()",
        {"h.py": "import weakref\n" + VALUE + "ALL = weakref.WeakValueDictionary(a=a)"},
    ),
    "files of a folder": (
        "from pathlib import Path\n" + COST + "[p.read_text() for p in Path('data').iterdir()]",
        {"data/x": "EDIT"},
    ),
    "files of a glob": (
        "import glob\n" + READ + " for name in sorted(glob.glob('**/*.csv', recursive=True)):\n"
        "  with open(name) as file: file.read()",
        {"data/deep/x.csv": "EDIT"},
    ),
    "file in either branch": (
        COST + "open('d.txt' if k == 'a' else 'e.txt', 'rb').read()",
        {"d.txt": "EDIT", "e.txt": ""},
    ),
    "file read beside a log and a counter": (
        "from pathlib import Path\nPATHS = {'log': 'calls.txt', 'data': 'd.txt'}\n"
        "def note(path, text):\n with open(path, mode='a') as file: print(text, file=file)\n"
        + READ
        + " note(PATHS['log'], PATHS['data'])\n path = Path('count')\n"
        " path.write_text(str(int(path.read_text()) + 1))\n path = Path(PATHS['data'])\n"
        " return path.read_text(), open(PATHS['log']).read()",
        {"d.txt": "EDIT", "count": "0"},
    ),
    "script that it runs": (
        "import subprocess, sys\n" + READ + " subprocess.run([sys.executable, '-S', 's.py'])\n"
        " return open('result.txt').read()",
        {"s.py": "import os\nopen('result.txt', 'w').write(str(os.getpid()))  # EDIT"},
    ),
    "package with no __version__": (
        "import plain\n" + COST + "plain.a()",
        {"SITE/plain.py": "def a(): pass", "DIST/plain": "plain.py"},
    ),
    "package under another name": (
        "from plain import a\n" + COST + "a()",
        {"SITE/plain/__init__.py": "def a(): pass", "DIST/other": "plain/__init__.py"},
    ),
    "package whose __version__ lags": (
        "import plain\n" + COST + "plain.a()",
        {"SITE/plain.py": "__version__ = '0'\ndef a(): pass", "DIST/plain": "plain.py"},
    ),
    "namespace package": (
        "import ns.part\n" + COST + "ns.part.a()",
        {"SITE/ns/part/__init__.py": "def a(): pass", "DIST/ns_part": "ns/part/__init__.py"},
    ),
    "package imported inside": (
        READ + " from ns import part\n return part.a()",
        {"SITE/ns/part.py": "def a(): pass", "DIST/ns_part": "ns/part.py"},
    ),
}

# These had all that they need in version 0.1, so they keep its digests.
COVERED = {
    "members of a module": ("import p.h\n" + COST + "p.h.a()", {"p/h.py": VALUE}),
    "getattr of an object": ("class C: a = EDIT\n" + COST + "getattr(C, k)", {}),
    "method named eval": (
        "from h import cost",
        {"h.py": "class C:\n def eval(self, k): return EDIT\n" + COST + "C().eval(k)"},
    ),
    "standard library inside": (READ + " import math, os.path\n return math.sqrt(EDIT)", {}),
    "decorator": (
        "import functools\ndef twice(f):\n @functools.wraps(f)\n def g(k): return 2 * f(k)\n"
        " return g\n@twice\n@functools.cache\n" + COST + "EDIT",
        {},
    ),
    "context manager": (
        "import contextlib\n@contextlib.contextmanager\ndef c(): yield EDIT\n"
        + READ
        + " with c() as x: return x",
        {},
    ),
    "cached_property": (
        "import functools\nclass C:\n @functools.cached_property\n def x(self): return EDIT\n"
        + COST
        + "C().x",
        {},
    ),
    "staticmethod": ("class C:\n @staticmethod\n def x(): return EDIT\n" + COST + "C.x()", {}),
    "slots": ("class C: __slots__ = ['x']\nc = C()\nc.x = EDIT\n" + COST + "c.x", {}),
    "enum": ("import enum\nclass E(enum.Enum): a = EDIT\n" + COST + "E[k].value", {}),
    "dataclass default": (
        "from dataclasses import *\n@dataclass\n"
        "class C: x: list = field(default_factory=lambda: [EDIT])\n" + COST + "C().x",
        {},
    ),
    "registry": ("ALL = {}\nALL['a'] = lambda: EDIT\n" + COST + "ALL[k]()", {}),
    "lock": (
        "from h import cost",
        {"h.py": "import threading\nLOCK = threading.Lock()\n" + COST + "LOCK.locked() + EDIT"},
    ),
    "log": (COST + "open('calls.txt', 'a').write('EDIT')", {}),
    "flag": ("import os\n" + COST + "os.path.exists('flag'), print('flag', EDIT)", {"flag": ""}),
    "database that it adds to": (
        "import sqlite3\n" + READ + " with sqlite3.connect('calls.db') as db:\n"
        "  db.execute('CREATE TABLE IF NOT EXISTS t (x)')\n"
        "  db.execute('INSERT INTO t VALUES (EDIT)')\n db.close()",
        {},
    ),
}

DRIVER = """
import importlib, json, os, sys
from aiotune.process import environment
from aiotune.tasks.dependencies.value_walk import ValueWalk
from aiotune.tasks.fingerprint import digest

def digests(folder):
    os.chdir(folder)
    sys.path[:0] = folder, os.path.join(folder, "SITE")
    environment._install_roots = lambda: (*roots, os.path.join(folder, "SITE", ""))
    script = {"__name__": "__main__", "__file__": os.path.join(folder, "main.py")}
    with open("main.py") as file:
        exec(compile(file.read(), script["__file__"], "exec"), script)
    before, released = digest(script["cost"], {"k": "ab"}), ValueWalk().add(script["cost"])
    script["cost"]("a")
    after = digest(script["cost"], {"k": "ab"})
    sys.path[:] = path
    for name, module in list(sys.modules.items()):
        if name not in loaded and name.partition(".")[0] not in sys.stdlib_module_names:
            del sys.modules[name]
    return before, after, released.hexdigest()

path, loaded, roots = sys.path[:], set(sys.modules), environment._install_roots()
top = sys.argv[1]
print(json.dumps({name: digests(os.path.join(top, name)) for name in os.listdir(top)}))
"""


def make_project(folder, files, edit="1", remark=""):
    for name, text in files.items():
        if name.startswith("DIST/"):
            info = f"SITE/{name[5:]}-{edit}.dist-info"
            record = {f"{info}/METADATA": "Version: EDIT\n", f"{info}/RECORD": f"{text},,\n"}
            make_project(folder, record, edit)
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        commented = name.endswith(".py") and name != "s.py"
        (folder / name).write_text(remark * commented + text.replace("EDIT", edit))


@pytest.fixture(scope="module")
def digests(tmp_path_factory):
    """Each project's digests: as written, elsewhere with idle edits, and with a real edit."""
    found = []
    remark = "# A comment.\n\n"
    for seed, (edit, comment) in enumerate([("1", ""), ("1", remark), ("2", "")]):
        top = tmp_path_factory.mktemp("projects") / ("deeper/" * seed) / "all"
        for name, (script, files) in (REACHED | COVERED).items():
            main = {"main.py": f"{script}\nTRIALS = {seed}\n"}
            make_project(top / name, main | files, edit, comment)
        variables = os.environ | {"PYTHONHASHSEED": str(seed)}
        done = python("-B", "-c", DRIVER, top, env=variables)
        assert done.returncode == 0, done.stderr
        found.append(json.loads(done.stdout.splitlines()[-1]))
    return found


@pytest.mark.parametrize("name", REACHED | COVERED)
def test_only_a_real_edit_changes_a_digest(digests, name):
    (before, after_a_call, released), (moved, *_), (edited, *_) = (run[name] for run in digests)
    assert before == after_a_call == moved != edited
    assert (before == released) == (name in COVERED)


async def winner_and_new_trials(task, engine):
    calls = Path("calls.txt")
    calls.write_text("")
    result = await engine.start(task, strategy="grid").result()
    measured = len(calls.read_text())
    return result[task.name].config["k"], measured


async def test_an_open_engine_measures_what_was_edited_with_new_workers(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def cost(k):
        import never_loaded_here

        with open("calls.txt", "a") as log:
            log.write(k)
        return never_loaded_here.SIGN * never_loaded_here.TABLE[k]

    module = "import json\nSIGN = {}\nwith open('table.json') as file: TABLE = json.load(file)\n"
    write("never_loaded_here.py", module.format(1))
    write("table.json", '{"a": 1, "b": 2}')
    task = at.Objective(cost, {"k": ["a", "b"]})
    async with at.Engine(workers=1, records="records") as engine:
        assert await winner_and_new_trials(task, engine) == ("a", 2)
        write("never_loaded_here.py", module.format(1) + "def unused(): pass  # Idle.")
        assert await winner_and_new_trials(task, engine) == ("a", 0)
        write("never_loaded_here.py", module.format(-1))
        assert await winner_and_new_trials(task, engine) == ("b", 2)
        write("table.json", '{"a": 30, "b": 2}')
        assert await winner_and_new_trials(task, engine) == ("a", 2)
    assert "never_loaded_here" not in sys.modules


def test_a_module_that_was_edited_but_not_reloaded_counts_as_workers_will_load_it():
    script = """
        import importlib, pathlib, h
        from aiotune.tasks.fingerprint import digest
        for end in ("1", "1\\ndef g(): pass", "22"):
            pathlib.Path("h.py").write_text("def f(): return " + end)
            print(digest(h.f))
    """
    write("h.py", "def f(): return 1")
    first, idle, edited = python("-B", write("main.py", script)).stdout.split()
    assert first == idle != edited


def test_every_function_of_a_task_is_followed(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())

    def imports(*_):
        from edited_helper import value

        return value

    def reads(path, k):
        return Path(path).read_text()

    def fingerprints(edit):
        write("edited_helper.py", f"value = {edit}")
        write("data.txt", str(edit))
        space = {"k": [1]}
        options = {"args": imports, "reference": imports, "metrics": {"m": lambda: imports()}}
        checked = at.Function(lambda x, k: x, space, **options).plan().fingerprint
        given = at.Function(reads, space, args=("data.txt",)).plan().fingerprint
        return checked["arguments"], checked["check"], checked["metrics"], given["source"]

    assert not set(fingerprints(1)) & set(fingerprints(2))


@pytest.mark.skipif(WINDOWS, reason="It builds with cc -shared.")
@pytest.mark.parametrize(
    "loader",
    [
        "from fast import f",
        "import fast\ndef f(): return fast.f()",
        "def f():\n import fast\n return fast.f()",
        "import ctypes\nlib = ctypes.CDLL('./fast.so')\ndef f(): return lib.g()",
        "import ctypes\ng = ctypes.CDLL('./fast.so').g\ndef f(): return g()",
    ],
)
def test_a_compiled_extension_or_library_counts_by_its_file(loader):
    if not Path(include := sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("Python's headers are not installed.")
    source = """
        #include <Python.h>
        int g(void) { return 1; }
        static PyObject *f(PyObject *self, PyObject *none) { return PyLong_FromLong(g()); }
        static PyMethodDef methods[] = {{"f", f, METH_NOARGS}, {0}};
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, -1, methods};
        PyObject *PyInit_fast(void) { return PyModule_Create(&module); }
    """
    unlinked = ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")
    build = ["cc", "-shared", "-fPIC", f"-I{include}", *unlinked, write("fast.c", source)]
    subprocess.run([*build, "-o", "fast.so"], check=True)
    write("h.py", loader)
    script = """
        import h
        from aiotune.tasks.fingerprint import digest
        print(digest(h.f), digest(h.f))
        open("fast.so", "ab", 0).write(b"rebuilt")
        print(digest(h.f))
    """
    first, again, rebuilt = python(write("main.py", script)).stdout.split()
    assert first == again != rebuilt


@pytest.mark.parametrize(
    "words",
    [["{here}/tool/run.py"], ["-m", "tool.run"], ["-c", "import tool.run; print({k})"]],
    ids=["script", "module", "text"],
)
def test_a_command_counts_what_its_python_imports_and_reads(words, tmp_path, monkeypatch):
    files = {
        "tool/run.py": "from tool import h\nif __name__ == '__main__': h.f()",
        "tool/h.py": "import pathlib\nSCALE = 1\n"
        "print(SCALE, (pathlib.Path(__file__).parent / 'd.txt').read_text())",
        "tool/d.txt": "1",
        "tool/other.py": "",
    }

    def source(folder, changes):
        make_project(tmp_path / folder, files | changes)
        monkeypatch.chdir(tmp_path / folder)
        options = {"space": {"k": [1]}, "env": {"PYTHONPATH": "{here}"}}
        return at.Command([sys.executable, *words], **options).plan().fingerprint["source"]

    first = source("first", {})
    assert source("moved", {"tool/other.py": "x = 1"}) == first
    assert source("code", {"tool/h.py": files["tool/h.py"].replace("= 1", "= 2")}) != first
    assert source("data", {"tool/d.txt": "2"}) != first
