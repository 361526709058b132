"""Searches on a real Dask scheduler and its workers, on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from support.tuning import increment, indices, knob, rows, wait_for

from treadle import tune
from treadle.errors import TreadleWarning, TuningError
from treadle.tune.job_queue import JobQueue, Node, NodeLost

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_locks")]

LOOPBACK = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"


class Cluster:
    def __init__(self, folder):
        self._folder, self.processes = folder, {}

    def start(self, *words, **variables):
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *words, *LOOPBACK],
            cwd=self._folder,
            env={**os.environ, **variables},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self.processes[process.pid] = process
        return process

    def add_worker(self, threads):
        """Workers with other counts of threads are other kinds of machine."""
        words = "worker", self.address, "--nthreads", "1", "--no-nanny"
        return self.start(*words, TREADLE_NUM_THREADS=str(threads))


@pytest.fixture
def cluster(tmp_path):
    cluster, file = Cluster(tmp_path), tmp_path / "scheduler.json"
    try:
        cluster.start("scheduler", "--port", "0", "--scheduler-file", file)
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        cluster.address = json.loads(file.read_text())["address"]
        yield cluster
    finally:
        for process in cluster.processes.values():
            process.kill()
            process.wait()


class Doomed(Node):
    slots = 8

    def __init__(self, has_died):
        self.has_died = has_died

    def call(self, method, *args):
        raise NodeLost

    def close(self):
        pass


class Sound(Doomed):
    def call(self, method, *args):
        return "answered"


@pytest.mark.parametrize(("deaths", "outages"), [(4, 9), (5, 0)])
def test_only_the_deaths_of_its_workers_count_against_a_candidate(deaths, outages):
    with JobQueue() as jobs:
        jobs.add(site := Doomed(has_died=False))
        answer = jobs.submit(None, "trial")
        for has_died in [False] * outages + [True] * deaths:
            wait_for(lambda: site.is_lost)
            jobs.add(site := Doomed(has_died))
        wait_for(lambda: site.is_lost)
        jobs.add(Sound(has_died=False))
        assert (answer.result(300) == "answered") == (deaths < 5)


def test_a_worker_with_another_copy_of_the_formula_is_left_out(cluster):
    def edited():
        return increment(lambda x: x + int(os.environ.get("ADDEND", "1")))

    cluster.start("worker", cluster.address, "--nthreads", "1", "--no-nanny", ADDEND="2")
    option = tune.measure_option(tune.LocalBuilder(600), client=cluster.address)
    with pytest.raises(TuningError, match="declares another formula there than here"):
        tune.GridSearchTuner(tune.create(edited, ())).tune(1, option)


def test_a_killed_workers_trial_is_made_again_and_kinds_are_kept_apart(cluster, tmp_path):
    from distributed import Client  # Here, so that collecting the tests does not wait for it.

    stuck, tried, log = tmp_path / "stuck", tmp_path / "tried", tmp_path / "a.log"

    def sticky():
        step = knob("step", range(10))
        with open(tried, "a") as file:
            print(step, os.getppid(), file=file)
        if step == 6 and not stuck.exists():
            stuck.write_text(f"{os.getppid()}\n")
            time.sleep(1000)
        return increment(lambda x: x + 1 + (step == 3))

    def kill_its_worker():
        wait_for(lambda: stuck.exists() and stuck.read_text().endswith("\n"))
        cluster.processes[int(stuck.read_text())].kill()

    task, builder = tune.create(sticky, ()), tune.LocalBuilder(600)
    workers = [cluster.add_worker(threads=1) for _ in range(2)]
    with Client(cluster.address, set_as_default=False) as client:
        client.wait_for_workers(2)
        threading.Thread(target=kill_its_worker, daemon=True).start()
        tune.GridSearchTuner(task).tune(10, tune.measure_option(builder, client=client), log=log)
        assert sorted(indices(log)) == list(range(10))
        assert [row["config"]["index"] for row in rows(log) if row["result"][1]] == [3]
        places = [line.split() for line in tried.read_text().splitlines()]
        assert {int(pid) for step, pid in places if step == "6"} == {x.pid for x in workers}
        assert all(
            count == 1 for step, count in Counter(x[0] for x in places).items() if step not in "06"
        )

        wider = cluster.add_worker(threads=2)
        wait_for(lambda: len(client.nthreads()) == 2)

    def lose_the_wider(tuner, inputs, results):
        if tuner.machine.endswith("2 threads") and tuner.ttl == 7:
            wider.kill()

    # The first kind has its trials in the log, and the second is lost for good.
    tuner = tune.RandomTuner(task)
    option = tune.measure_option(builder, client=cluster.address, patience=0.5)
    with pytest.warns(TreadleWarning, match="2 threads .* its search ends after 3 trials"):
        tuner.tune(10, option, callbacks=[lose_the_wider], log=log)
    machines = Counter(row["machine"].rpartition(", ")[2] for row in rows(log))
    assert machines == {"1 thread": 10, "2 threads": 3}
    for machine, each in tuner.by_machine.items():
        own = [x.seconds for _, x in tune.record.load_from_file(log) if x.machine == machine]
        assert each.best_seconds == min(own) and each.best_measure_pair[1].machine == machine

    with pytest.raises(TuningError, match="no Dask worker is a 'Pentium'"):
        tuner.tune(1, tune.measure_option(client=cluster.address, machine="Pentium"))
