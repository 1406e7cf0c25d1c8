"""Work and hangs inside other people's pools and kernels."""

import pytest
from harness import until

MAP = """
    import datasets, os, re, time
    datasets.disable_progress_bars()
    def encode(row):
        {}
    datasets.Dataset.from_dict(dict(id=range(4000))).map(encode, num_proc={})
"""
NOTEBOOK = """
    import nbclient, nbformat, os, time
    cells = ["import time", {!r}, "print('still here')"]
    def think(cell_index, **_):
        while cell_index == 2 and not os.path.exists("enough"): time.sleep(0.1)
    book = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(book, kernel_name="python3", on_cell_start=think).execute()
"""


def outlasts_the_limit(job, state):
    job.start("--kill-after", "4")
    until(lambda: job.verdict.get("progress") == state or job.process.poll() is not None)
    (job.folder / "enough").touch()
    assert job.wait().code == 0, job.err


@pytest.mark.parametrize("processes", [None, 2])
def test_a_slow_map_is_work_also_without_its_bar(job, processes):
    source = MAP.format('os.path.exists("enough") or time.sleep(0.1)', processes)
    outlasts_the_limit(job.write(source, prelude=""), "working")


def test_a_stuck_child_of_map_is_named_with_its_line(job):
    source = MAP.format('if row["id"] == 9: re.match("(a+)+$", "a" * 60 + "!")  # here', 2)
    job.write(source, prelude="").run("--kill-after", "8")
    job.expect("process.stuck", [0])
    assert "still prints" not in job.err


def test_a_notebook_between_cells_is_idle(job):
    outlasts_the_limit(job.write(NOTEBOOK.format("pass"), prelude=""), "idle")


def test_a_cell_that_hangs_is_ended(job):
    job.write(NOTEBOOK.format("time.sleep(999)"), prelude="").run("--kill-after", "8")
    job.expect("process.stuck", [0], line=1)
    assert job.code == 124


def test_under_watch_the_verdict_shows_in_the_cell_with_its_line(job):
    job.write("""
        import nbclient, nbformat
        sources = [
            "import time\\ndef fetch():\\n    time.sleep(16)",
            "import unhang; unhang.watch('run')",
            "fetch()",
        ]
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
        nbclient.execute(notebook)
        print(*(output.text for output in notebook.cells[2].outputs))
    """, prelude="")  # fmt: skip
    job.env.pop("PYTEST_CURRENT_TEST")  # With it, ipykernel leaves its descriptors alone.
    shown = job.run_bare().stdout
    assert "process.stuck" in shown and "cell [1]:3   time.sleep(16)" in shown, shown
