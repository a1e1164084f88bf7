"""The pipe between `precast check` or `precast measure` and its worker."""

import os

import pytest

from precast import DriverError
from precast._bench.supervisor import supervise


@pytest.fixture
def run_worker(tmp_path, monkeypatch):
    """Runs a worker whose `main` has these statements. Gives whether it ended, and its results."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def run(*statements):
        lines = ["import os", "from precast._bench.supervisor import serve", "def main(channel):"]
        lines += [f"    {statement}" for statement in statements]
        (tmp_path / "worker.py").write_text("\n".join([*lines, "serve(main)"]))
        results = []
        return supervise("worker", [], timeout=60, record=results.append), results

    return run


def test_what_a_worker_prints_is_not_taken_for_a_result(run_worker):
    printing = "print('a library speaks', end='', flush=True)"
    assert run_worker(printing, "channel.report({'m': 1})") == (True, [{"m": 1}])


def test_a_crash_is_blamed_on_the_announced_work(run_worker):
    outcome = run_worker("channel.report({'m': 1})", "channel.announce({'m': 2})", "os._exit(3)")
    assert outcome == (False, [{"m": 1}, {"m": 2, "error": "it crashed with status 3"}])


def test_a_crash_after_a_result_is_blamed_on_no_kernel(run_worker):
    with pytest.raises(DriverError, match=r"outside any kernel \(it crashed with status 3\)"):
        run_worker("channel.announce({'m': 1})", "channel.report({'m': 1})", "os._exit(3)")


def test_a_file_in_the_working_folder_is_not_imported(run_worker, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "numpy.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(project)
    assert run_worker("import numpy", "channel.report({'m': numpy.ndim(0)})") == (True, [{"m": 0}])
