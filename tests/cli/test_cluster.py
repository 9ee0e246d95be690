"""A real Dask scheduler with two worker processes, all on loopback."""

import inspect
import socket
import subprocess
import sys
import threading
import time

import pytest
from distributed import Client, LocalCluster

from tests.support import JOB
from tracegraph.parsers.run import executors


def hold_tasks(flag):
    """Run on a worker: from now on its tasks begin, say so, and never end."""
    import pathlib
    import time

    from tracegraph.parsers.run import dispatch

    def stuck(*_):
        pathlib.Path(flag).touch()
        time.sleep(60)

    dispatch.read_source = stuck


def test_the_same_json_as_locally_even_if_a_worker_is_killed(cli, tmp_path):
    expected = [cli(command, JOB, "--json") for command in ("ranks", "analyze")]
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        LocalCluster(n_workers=0, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        address = cluster.scheduler_address
        command = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            address,
            "--no-nanny",
            "--no-dashboard",
        ]
        command += ["--host", "127.0.0.1", "--nthreads", "1", "--local-directory", tmp_path]
        workers = [
            subprocess.Popen([*command, "--name", name], stderr=subprocess.DEVNULL) for name in "ab"
        ]
        try:
            client.wait_for_workers(2, timeout=60)
            assert cli("ranks", JOB, "--json", "--scheduler", address) == expected[0]

            flag = tmp_path / "busy"
            doomed = [
                key for key, w in client.scheduler_info()["workers"].items() if w["name"] == "a"
            ]
            source = inspect.getsource(hold_tasks) + f"hold_tasks({str(flag)!r})"
            client.run(exec, source, {}, workers=doomed)

            def kill_when_busy():
                deadline = time.monotonic() + 30
                while not flag.exists() and time.monotonic() < deadline:
                    time.sleep(0.01)
                workers[0].kill()

            threading.Thread(target=kill_when_busy).start()
            run = cli("analyze", JOB, "--json", "--scheduler", address)
            assert flag.exists()
            assert (run.code, run.out) == (0, expected[1].out)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.parametrize("form", ["tcp://127.0.0.1:{}", "nonsense://127.0.0.1:{}"])
def test_an_unreachable_scheduler(cli, monkeypatch, form):
    monkeypatch.setattr(executors, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = cli("ranks", JOB, "--scheduler", form.format(closed.getsockname()[1]))
    assert (run.code, run.err.count("\n"), "no Dask scheduler answers" in run.err) == (2, 1, True)
