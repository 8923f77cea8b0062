"""Tuning and its progress display, in a real Jupyter kernel."""

import textwrap

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

from tests.helpers import WINDOWS, is_alive

pytestmark = pytest.mark.filterwarnings("ignore:Proactor event loop:RuntimeWarning")

DEFINITIONS = """
    import os, time
    import aiotune as at
    offset = 3
    def cost(x):
        time.sleep(0.05)
        return abs(x - offset)
"""


class RecordingClient(NotebookClient):
    """Keeps every state of every display, which a saved notebook does not."""

    def __init__(self, *cells, on_frame=lambda notebook: None):
        cells = [nbformat.v4.new_code_cell(textwrap.dedent(cell)) for cell in cells]
        super().__init__(nbformat.v4.new_notebook(cells=cells), timeout=100, allow_errors=True)
        self.frames, self._on_frame = [], on_frame

    def process_message(self, message, *rest):
        if message["msg_type"].endswith("display_data"):
            self.frames.append(message["content"]["data"]["text/html"])
            self._on_frame(self)
        return super().process_message(message, *rest)


@pytest.fixture(autouse=True)
def private_folders(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))


def test_await_at_the_top_level_with_live_progress_and_a_resume_in_a_new_kernel():
    tuning = """
        task = at.Objective(cost, {"x": range(30)}, name="<b>cost</b>")
        result = await at.tune(task, records="r", workers=1, progress=PROGRESS)
        print(result[task.name].config)
    """
    notebook = RecordingClient(DEFINITIONS, tuning.replace("PROGRESS", "None"))
    table, printed = notebook.execute().cells[1].outputs
    assert printed.text == "{'x': 3}\n"
    assert "30/30 trials, 0 failed, done after" in table.data["text/plain"]
    assert len({frame for frame in notebook.frames if "<progress" in frame}) >= 3
    assert "&lt;b&gt;cost" in notebook.frames[-1] and ">x=3" in notebook.frames[-1]

    count = "print(len(os.listdir('r')))"
    again = RecordingClient("1", DEFINITIONS, tuning.replace("PROGRESS", "False"), count)
    cells = again.execute().cells
    assert [out.text for cell in cells[2:] for out in cell.outputs] == ["{'x': 3}\n", "1\n"]


@pytest.mark.skipif(WINDOWS, reason="ipykernel cannot interrupt an await there")
def test_an_interrupt_ends_the_workers_and_keeps_the_kernel_and_the_trials():
    descendants = []

    def interrupt(notebook):
        if ">x=" in notebook.frames[-1] and not descendants:
            kernel = psutil.Process(notebook.km.provisioner.pid)
            descendants.extend(child.pid for child in kernel.children(recursive=True))
            kernel.send_signal(2)

    tuning = "await at.tune(at.Objective(cost, {'x': range(10**6)}), records='r', seconds=45)"
    after = "import psutil; print(len(at.Best.load('r')), psutil.Process().children())"
    notebook = RecordingClient(DEFINITIONS, tuning, after, on_frame=interrupt)
    cells = notebook.execute().cells
    assert "interrupted after" in notebook.frames[-1]
    assert cells[2].outputs[0].text == "1 []\n"
    assert descendants and not any(map(is_alive, descendants))
