"""A job's state from given evidence, and in random histories of jobs, sidecars and a store."""

import dataclasses
import itertools
import os
import random
from dataclasses import dataclass
from datetime import datetime, timezone

import pytest

from ckptd_service.core import jobs as job_keys
from ckptd_service.core.job_ledger import JobAccount, JobLedger
from ckptd_service.core.job_records import JobEndRecord, JobStartRecord
from ckptd_service.core.job_state import Evidence, judge
from ckptd_service.core.jobs import JobStart
from ckptd_service.core.models import ResumePoint
from ckptd_service.repository import jobs
from ckptd_service.repository.catalog import Catalog
from ckptd_service.repository.history import History
from support.interleaving import MemoryStore

HISTORIES = int(os.environ.get("CKPTD_TEST_JOB_HISTORIES", "0"))
HEARTBEAT, HANG_UP = 30, 10


def attempt(number, unique=1):
    return f"{number:06d}-{unique << 16:08x}"


def saved_by(id, at):
    return ResumePoint(id=f"{id}-{1:012d}-0000", step=1, saved_at=datetime.fromtimestamp(at, timezone.utc))


def job(number, began, ending=None, at=0, *, step=None, alive_until=0, **seen):
    record = JobStartRecord(host="", world_size=1, seen_at=max(0, alive_until - 90), alive_until=alive_until)
    end = JobEndRecord(time=at, error="Error", step=step) if ending else None
    return Evidence(JobStart(attempt(number), 1000 * began, None), record, ending, end, **seen)


CONNECTED = {"rank": 0, "is_connected": True}
CASES = {
    "no job": ("idle", [], []),
    "a sign of life that holds": ("training", [job(1, 10, alive_until=1001)], []),
    "one that has lapsed": ("silent", [job(1, 10, alive_until=999)], []),
    "a release that wrote none": ("unknown", [job(1, 10)], []),
    "a crash that the store lacks": ("crashed", [job(1, 10, alive_until=1001)], [job(1, 10, "crashed", 20, rank=0)]),
    "its sidecar has lost it": ("unknown", [job(1, 10, alive_until=1001)], [job(1, 10, rank=0)]),
    "it is back": ("training", [job(1, 10, "vanished", 20)], [job(1, 10, **CONNECTED)]),
    "another node's crash": ("crashed", [job(1, 10, "crashed", 20)], [job(1, 10, **CONNECTED)]),
    "rank 0 closes after that": ("crashed", [job(1, 10, "crashed", 20)], [job(1, 10, "closed", 30, rank=0)]),
    "rank 0's node is lost": ("silent", [job(1, 10, alive_until=999)], [job(1, 10, rank=1, is_connected=True)]),
    "a member's ranks are gone": ("vanished", [job(1, 10, alive_until=1001)], [job(1, 10, "vanished", 990, rank=1)]),
    "but it has gone on": ("training", [job(1, 10, alive_until=1001)], [job(1, 10, "vanished", 20, rank=1)]),
    "a reader before the crash": ("crashed", [job(1, 10, "crashed", 40), job(2, 20, "closed", 30)], []),
    "a reader after it": ("crashed", [job(1, 10, "crashed", 20), job(2, 30, "closed", 40)], []),
    "one that stays": ("crashed", [job(1, 10, "crashed", 20)], [job(2, 12, **CONNECTED)]),
    "it outlasts a clean end": ("closed", [job(1, 10, "closed", 20, step=1), job(2, 12, alive_until=1001)], []),
    "a reader's crash": ("training", [job(1, 10, alive_until=1001), job(2, 20, "crashed", 990)], []),
    "a crash in restore": ("crashed", [job(1, 10, "closed", 20, step=1), job(2, 30, "crashed", 40)], []),
    "one before any attempt": ("crashed", [job(1, 10, "closed", 20, step=1), job(0, 30, "crashed", 40)], []),
    "a job after a crash": ("training", [job(1, 10, "crashed", 20)], [job(2, 30, **CONNECTED)]),
    "a run that was removed": ("idle", [], [job(1, 10, "crashed", 20, rank=0, stored_at=21)]),
}


@pytest.mark.parametrize(("state", "stored", "seen"), CASES.values(), ids=CASES)
def test_a_runs_state(state, stored, seen):
    assert judge(stored, seen, saved_by(attempt(1), 15), asked_at=1000, now=1000).state == state


@pytest.mark.parametrize(
    ("state", "stored", "asked_at"),
    [
        ("unknown", [], 0),
        ("unknown", [job(1, 10, "closed", 20)], 0),
        ("unknown", [job(1, 10, alive_until=900)], 850),
        ("crashed", [job(1, 10, "crashed", 20)], 850),
    ],
)
def test_an_answer_that_is_old_or_missing_proves_no_silence(state, stored, asked_at):
    assert judge(stored, [], None, asked_at=asked_at, now=1000).state == state


def test_a_job_that_resumes_the_newest_is_training_though_its_clock_is_behind():
    newest, resumed = saved_by(attempt(1), 15), job(2, 12, **CONNECTED)
    resumed = dataclasses.replace(resumed, start=JobStart(attempt(2), 12_000, newest.id))
    assert judge([job(1, 10, "crashed", 20)], [resumed], newest, asked_at=1000, now=1000).state == "training"


def test_a_job_that_died_with_its_sidecar_has_vanished_once_another_has_come():
    stored = [job(1, 10, alive_until=100), job(2, 200, "closed", 300, step=2)]
    found = judge(stored, [], saved_by(attempt(2), 250), asked_at=1000, now=1000)
    assert (found.state, [past.state for past in found.all]) == ("closed", ["vanished", "closed"])


def account(id, began, rank=0, *, is_tentative=False):
    record = JobStartRecord(host="", world_size=2, process=f"{id}/{rank}", attempt=id)
    start = JobStart(id, int(1000 * began), None)
    return JobAccount(store="", run="run", rank=rank, start=start, record=record, is_tentative=is_tentative)


def write_owed(ledger, catalog, now):
    while owed := ledger.owed:
        jobs.write(catalog, owed[0])
        ledger.note_stored(owed[0], now)


def test_calls_that_overtake_each_other_change_nothing():
    calls = [
        lambda ledger: ledger.connect(account(attempt(1), 1, is_tentative=True), 2),
        lambda ledger: ledger.connect(account(attempt(1), 1), 2),
        lambda ledger: ledger.end(account(attempt(1), 1, rank=1), "closed", JobEndRecord(time=2)),
        lambda ledger: ledger.end(account(attempt(1), 1), "stopped", JobEndRecord(time=2)),
    ]
    for order in itertools.permutations(calls):
        ledger = JobLedger([], 0, HEARTBEAT)
        for call in order:
            call(ledger)
        assert [(job.rank, job.is_tentative, job.ending) for job in ledger.owed] == [(0, False, "stopped")]


def test_only_a_reader_is_given_up_when_the_store_refuses():
    ledger = JobLedger([], 0, HEARTBEAT)
    for number, ending, step in ((1, "closed", None), (2, "closed", 5), (3, "crashed", None)):
        ledger.end(account(attempt(number), 1), ending, JobEndRecord(time=2, step=step))
    ledger.note_refusal("run")
    assert [job.start.id for job in ledger.to_keep] == [attempt(2), attempt(3)]


def test_a_sign_of_life_does_not_bring_a_removed_run_back():
    ledger, catalog = JobLedger([], 0, HEARTBEAT), Catalog(MemoryStore(objects := {}))
    ledger.connect(account(attempt(1), 1), 1)
    write_owed(ledger, catalog, 1)
    objects.clear()
    ledger.tick(1 + HEARTBEAT, lambda *_: False)
    assert ledger.owed
    write_owed(ledger, catalog, 1 + HEARTBEAT)
    assert objects == {}


def test_the_trainer_keeps_its_records_however_many_readers_come():
    ledger, catalog = JobLedger([], 0, HEARTBEAT), Catalog(MemoryStore({}))
    catalog.run("run").touch(catalog.run("run").attempt_keys(attempt(1))[0])
    ledger.end(account(attempt(1), 1), "crashed", JobEndRecord(time=2))
    for number in range(job_keys.KEPT + 3):
        ledger.end(account(attempt(2, 1 + number), 3 + number), "closed", JobEndRecord(time=4 + number))
    write_owed(ledger, catalog, 100)
    found = jobs.of(History.stored(catalog, "run"))
    assert (found.state, len(found.all)) == ("crashed", job_keys.KEPT + 1)


@dataclass
class TrueJob:
    id: str
    began: float
    # The node of each rank.
    nodes: list[int]
    is_tentative: bool = True
    step: int | None = None
    ending: str | None = None
    ended_at: float = 0
    # The nodes that have been told how it ended, and have not lost their buffer since.
    witnesses: frozenset[int] = frozenset()

    def accounts(self):
        return [account(self.id, self.began, rank, is_tentative=self.is_tentative) for rank in range(len(self.nodes))]


class World:
    """Two nodes and a store. The ledgers, the records and the verdicts are the real ones."""

    def __init__(self, seed):
        self.random, self.now, self.log = random.Random(seed), 1000.0, []
        self.sees_processes = self.random.random() < 0.5
        self.catalog, self.answers = Catalog(MemoryStore({})), True
        self.ledgers, self.buffers = [JobLedger([], self.now, HEARTBEAT) for _ in range(2)], [[], []]
        self.jobs, self.calls, self.newest = [], [], None
        self.last_look = [], 0

    @property
    def running(self):
        return [job for job in self.jobs if not job.ending]

    def attend(self, job, only=None):
        for node, told in zip(job.nodes, job.accounts(), strict=True):
            if self.ledgers[node] and only in (None, node):
                self.ledgers[node].connect(told, self.now)
                self.calls.append((node, told))

    def start(self):
        if self.answers and len(self.jobs) < job_keys.KEPT:
            number = int(self.newest.id[:6]) + 1 if self.newest else 1
            nodes = self.random.choice([[0], [1], [0, 1], [1, 0], [0, 0]])
            self.jobs.append(TrueJob(attempt(number, len(self.jobs) + 1), self.now, nodes))
            self.attend(self.jobs[-1])

    def restore(self, job):
        job.is_tentative = False
        self.attend(job)

    def save(self, job):
        if all(self.ledgers[node] for node in job.nodes) and (self.newest is None or job.id >= self.newest.id[:15]):
            self.restore(job)
            job.step = 1
            if self.answers:
                self.newest = saved_by(job.id, self.now)

    def end(self, job, ending, ranks):
        job.ending, job.ended_at = ending, self.now
        for rank in ranks:
            if ledger := self.ledgers[job.nodes[rank]]:
                ledger.end(job.accounts()[rank], ending, JobEndRecord(time=self.now, error="Error", step=job.step))
                job.witnesses |= {job.nodes[rank]}
        for node, told in [call for call in self.calls if call[1].start.id == job.id]:
            self.ledgers[node].disconnect(told)
            self.calls.remove((node, told))

    def close(self, job):
        self.end(job, "closed", self.random.sample(range(len(job.nodes)), len(job.nodes)))

    def crash(self, job):
        self.end(job, "crashed", [self.random.randrange(len(job.nodes))])

    def kill(self, job):
        self.end(job, "vanished", [])

    def outage(self):
        self.answers = not self.answers

    def restart(self):
        """Kill a sidecar, with or without its buffer, or start one that is down."""
        if self.ledgers[node := self.random.randrange(2)]:
            self.ledgers[node], self.calls = None, [call for call in self.calls if call[0] != node]
            if self.random.random() < 0.3:
                self.buffers[node] = []
                for job in self.jobs:
                    job.witnesses -= {node}
        else:
            self.ledgers[node] = JobLedger(self.buffers[node], self.now, HEARTBEAT)
            for job in self.running:
                self.attend(job, node)

    def wait(self):
        self.now += self.random.choice([HANG_UP, HEARTBEAT, 4 * HEARTBEAT])

    def is_gone(self, process, absence):
        if self.sees_processes:
            return not any(process.startswith(job.id) for job in self.running)
        return absence > HANG_UP

    def step(self):
        event = self.random.choice([self.start, self.start, self.outage, self.restart, self.restart, self.wait])
        arguments = []
        if self.running and self.random.random() < 0.5:
            event = self.random.choice([self.restore, self.save, self.save, self.close, self.crash, self.kill])
            arguments = [self.random.choice(self.running)]
        self.log.append((event.__name__, *(job.id for job in arguments)))
        event(*arguments)
        self.now += 1
        for node, ledger in enumerate(self.ledgers):
            if ledger:
                ledger.tick(self.now, self.is_gone)
                if self.answers:
                    write_owed(ledger, self.catalog, self.now)
                self.buffers[node] = ledger.to_keep
        self.now += 1
        if self.answers:
            self.last_look = jobs.evidence(History.stored(self.catalog, "run")), self.now

    def view(self, ledger):
        """As a sidecar sees the run, or without one as `ckptd ls` does."""
        (stored, asked_at), seen = self.last_look, ledger.evidence("run") if ledger else []
        return judge(stored, seen, self.newest, asked_at=asked_at, now=self.now)

    def check_job(self, job, state, node):
        first = job.nodes[0]
        assert state != "closed" or job.ending == "closed"
        assert state != "crashed" or job.ending == "crashed"
        if job.ending and state == "training":
            # Only the last sign of life can mislead, and only if its sidecar could not take it back.
            is_known = self.ledgers[first] and any(
                seen.start.id == job.id and seen.rank == 0 for seen in self.ledgers[first].evidence("run")
            )
            assert self.now - job.ended_at <= 3 * HEARTBEAT
            assert not (is_known and (self.answers or node == first))
        if job.ending == "crashed" and any(self.ledgers[n] and (self.answers or n == node) for n in job.witnesses):
            assert state == "crashed" or (not self.answers and state != "closed")
        if not job.ending and self.ledgers[first] and (node == first or (self.answers and not job.is_tentative)):
            # Elsewhere, one that a later job has replaced is in doubt until its next sign of life.
            assert state == "training" or (state == "unknown" and node != first and job.id < self.newest.id[:15])

    def check(self):
        views = {node: self.view(ledger) for node, ledger in enumerate(self.ledgers) if ledger}
        views |= {None: self.view(None)} if self.answers else {}
        by_id = {job.id: job for job in self.jobs}
        for node, view in views.items():
            for past in view.all:
                self.check_job(by_id[past.id], past.state, node)
            if self.answers:
                owed = (
                    job for job in self.jobs if job.ending == "crashed" and any(self.ledgers[n] for n in job.witnesses)
                )
                assert {job.id for job in owed} <= {past.id for past in view.all}
            # A run is closed only by a job that did so after the crash of the one that saved last.
            saver = by_id[self.newest.id[:15]] if self.newest else None
            if view.state == "closed" and saver and saver.ending == "crashed" and self.answers:
                assert by_id[view.current.id].step or saver.id not in {past.id for past in view.all}
        return {view.state for view in views.values()}


def test_in_random_histories_no_ended_job_trains_and_no_crash_is_closed():
    states = set()
    for seed in range(100 * HISTORIES or 60):
        world = World(seed)
        for _ in range(40):
            world.step()
            try:
                states |= world.check()
            except AssertionError as error:
                error.add_note(f"seed {seed}: {world.log}")
                raise
    assert states == {"idle", "training", "crashed", "vanished", "silent", "closed", "unknown"}
