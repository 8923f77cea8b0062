"""How long a report of many trials takes to write, and to open in Chromium.

The records are made up: six knobs, one of them different in every trial, and a tenth failed with
compiler output. The clock runs from asking for the file until a frame with the chart is on screen.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_machine, spread

sys.path.append(str(Path(__file__).resolve().parents[1]))
from tests.records.sample_records import searched, task_key, write_run
from tests.ui.browsing import CHROMIUM, chromium

TARGET_SECONDS = 3
PAINTED = """async () => {
    const canvas = document.querySelector("canvas");
    const frame = () => new Promise(requestAnimationFrame);
    const pixels = () => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    do await frame(); while (!pixels().data.some(Boolean));
    await frame();
}"""


def write_report(folder, trials, tasks):
    layers = (searched(task_key(f"layer{at}"), trials // tasks, at) for at in range(tasks))
    write_run(folder, *(record for layer in layers for record in layer))
    report = folder.with_suffix(".html")
    start = time.perf_counter()
    command = [sys.executable, "-m", "aiotune", "report", folder, "-o", report]
    subprocess.run(command, check=True, capture_output=True)
    return report, time.perf_counter() - start


def open_report(browser, report, trials):
    """Seconds to open it, then to draw it again for a click."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        start = time.perf_counter()
        page.goto(report.as_uri())
        page.evaluate(PAINTED)
        opened = time.perf_counter()
        page.get_by_role("button", name="Near the best").click()
        page.evaluate(PAINTED)
        redrawn = time.perf_counter()
        assert page.get_attribute("canvas", "aria-label").startswith(f"{trials:,} trials")
    return opened - start, redrawn - opened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tasks", nargs="+", type=int, default=[1, 100])
    flags = parser.parse_args()
    if CHROMIUM is None:
        sys.exit("This needs chromium on the PATH.")
    print_machine()
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        print(f"Chromium {browser.version}; the target is to open within {TARGET_SECONDS} s")
        for tasks in flags.tasks:
            report, writing = write_report(Path(scratch, f"tasks-{tasks}"), flags.trials, tasks)
            runs = [
                open_report(browser, report, flags.trials // tasks) for _ in range(flags.repeats)
            ]
            opening, redrawing = zip(*runs, strict=True)
            print(
                f"{flags.trials:,} trials in {tasks} tasks: {report.stat().st_size / 1e6:.1f} MB, "
                f"written in {writing:.1f} s, opens in {spread(opening)} s "
                f"({'met' if max(opening) <= TARGET_SECONDS else 'MISSED'}), "
                f"redraws in {spread(redrawing)} s"
            )


if __name__ == "__main__":
    main()
