"""Fails store call N of each kind of work on a run, or answers it wrongly, for every N, and checks the promises."""

import collections
import contextlib
import itertools
import os
import re
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import ckptd
from ckptd_service.core import records
from ckptd_service.core.records import AttemptRecord, Retention
from ckptd_service.errors import StoreError
from ckptd_service.repository import prune
from ckptd_service.repository.catalog import Catalog
from ckptd_service.repository.history import History
from ckptd_service.repository.verify import verify
from ckptd_service.stores import Body, open_store
from ckptd_service.stores.parallel import each
from support.processes import eventually
from support.s3 import Proxy
from support.states import assert_same, weights
from support.wrong_answers import WRONG_ANSWERS

pytestmark = pytest.mark.slow

FOREIGN = "notes.txt"
# Cases that wait out a pause run beside each other.
AT_ONCE = 4
# In place of a call's number: the first try of each.
EVERY_CALL = 0


def state_at(step):
    return {"own": weights(step, 0.01), "frozen": ckptd.Replicated(weights(0, 0.3))}


def check_loads(ckpt, checkpoint):
    expected = state_at(checkpoint.step)
    assert_same(ckpt.load(checkpoint), expected | {"frozen": expected["frozen"].value})


class Case:
    """A run of its own, with steps 1 to 3 and the tag "first" on step 1."""

    def __init__(self, world, name, number, mode):
        self.world, self.name, self.mode = world, name, mode
        self._number = number
        world.put_all({f"{name}/{key}": data for key, data in world.template.items()})

    @contextlib.contextmanager
    def failing(self):
        calls, tries = itertools.count(1), collections.Counter()

        def is_due(request):
            if f"/{self.name}/" not in request.line + request.body[:400].decode(errors="replace"):
                return False
            if self._number == EVERY_CALL:
                # Google's uploads differ only in their bodies.
                tries[
                    call := (request.line, request.headers["Range"], *re.findall(b'"name": ".*?"', request.body[:400]))
                ] += 1
                return tries[call] % 2
            number = next(calls)
            return number == self._number or (self.mode == "from then on" and number > self._number)

        # Not a 503, which would be tried again at once and so hide the failure from most of the code.
        refusal = {"error": (403, "AccessDenied"), "after": self.mode == "after"}
        self.fault = self.world.proxy.inject("", when=is_due, **WRONG_ANSWERS.get(self.mode, refusal))
        try:
            yield
        finally:
            self.world.proxy.faults.remove(self.fault)

    def has_reader(self):
        return bool(Catalog(self.world.store).run(self.name).holds().readers)

    def client(self, **options):
        return self.world.sidecar.client(self.name, **options)

    def succeeds(self, call):
        """Whether it did. A failure must name the store, and be that of a refusal. A wrong answer is tried again."""
        try:
            call()
        except (ckptd.Unavailable, ckptd.Timeout, StoreError) as error:
            assert self.fault.fired and "s3://" in str(error) and self.mode not in WRONG_ANSWERS, error
            return False
        return True

    def stored_steps(self):
        """All that the store alone lists as durable must load, and nothing but checkpoints may have gone."""
        world = self.world
        with world.reader.client(self.name) as ckpt:
            listed = ckpt.checkpoints()
            for checkpoint in listed:
                assert checkpoint.status == "durable"
                check_loads(ckpt, checkpoint)
            assert ckpt.get("first").step == 1
            latest = ckpt.get()
        assert all(world.store.get(f"{self.name}/{key}") for key in world.template if FOREIGN in key)
        return [checkpoint.step for checkpoint in listed], latest

    def check_heals(self, steps, latest):
        """A prune without faults finishes the job, and leaves no byte that nothing uses."""
        catalog = Catalog(self.world.store)
        # A reader's hold keeps a checkpoint while it is on its way out, or could not be removed.
        held = {int(lease.checkpoint.split("-")[2]) for lease in catalog.run(self.name).holds().readers}
        prune.prune(catalog, self.name, prune.Rules(Retention(keep_last=1)))
        history = History.stored(catalog, self.name)
        checked = verify(history, None, lambda done, total: None)
        assert (checked.damage, history.checkpoint(history.latest()).step) == ((), latest)
        left = {checkpoint.step for checkpoint in history.checkpoints()}
        assert set(steps) <= left <= set(steps) | held
        packs = [size for key, size in self.world.store.list(f"{self.name}/data/").items() if key.endswith(".pack")]
        assert sum(packs) < checked.nbytes + 50_000


def save(case):
    """An attempt's first flush, and an incremental one with a tag, each followed by retention."""
    ckpt, saves = case.client(keep_last=1), []
    ckpt.restore({})
    eventually(lambda: not case.has_reader())

    def is_stopped():
        return case.mode == "from then on" and case.fault.fired

    with case.failing():
        for step in (4, 5):
            saves.append(ckpt.save(step, state_at(step), tags=["second"] * (step == 5)))
            saves[-1].wait("buffered")
            eventually(lambda: saves[-1].checkpoint.status == "durable" or is_stopped())
        if is_stopped():
            reported = [save.checkpoint.step for save in saves if save.checkpoint.status == "durable"]
            assert case.stored_steps()[1].step >= max([3, *reported])
        else:
            ckpt.close()
    for save in saves:
        eventually(lambda save=save: save.checkpoint.status == "durable")
    ckpt.close()
    latest = case.stored_steps()[1]
    assert (latest.step, latest.tags) == (5, ("second",))
    case.check_heals([1, 5], 5)


def restore(case):
    ckpt, state = case.client(), state_at(0)
    with case.failing():
        if case.succeeds(lambda: state.update(found=ckpt.restore(state))):
            assert state["found"].step == 3
            assert_same(state["own"], state_at(3)["own"])
        eventually(lambda: case.fault.fired or not case.has_reader())
    assert ckpt.restore({}).step == 3
    ckpt.close()
    assert case.stored_steps()[0] == [1, 2, 3]


def rollback(case):
    ckpt = case.client()
    with case.failing():
        worked = case.succeeds(lambda: ckpt.rollback(2))
    steps, latest = case.stored_steps()
    assert steps == [1, 2, 3]
    assert latest.step in ([2] if worked else [2, 3])
    assert ckpt.rollback(2).step == ckpt.restore({}).step == 2
    ckpt.close()
    case.check_heals([1, 2, 3], 2)


def pruning(case):
    """As `ckptd prune --keep-last 1` does it."""
    rules = prune.Rules(Retention(keep_last=1))
    with case.failing():
        worked = case.succeeds(lambda: prune.prune(Catalog(case.world.faulty), case.name, rules))
    steps, latest = case.stored_steps()
    assert (latest.step, steps) in [(3, [1, 3])] + [(3, [1, 2, 3])] * (not worked)
    case.check_heals([1, 3], 3)


def compacting(case):
    """A first compaction: of many tombstones, of step 2's, and of attempts that came to nothing."""
    world, rules = case.world, prune.Rules(Retention(keep_last=1))
    prune.prune(Catalog(world.store), case.name, rules)
    run = Catalog(world.store).run(case.name)
    (second,), latest = run.deleted().tombstones, max(run.commits())
    objects = {run.tombstone_key(f"{second[:-4]}{repeat:04d}"): b"" for repeat in range(1, 100)}
    for number in range(2, 12):
        attempt = AttemptRecord(id=f"{number:06d}-00000000", parent=latest, world_size=1)
        objects[run.attempt_key(attempt.id)] = records.encode(attempt)
    world.put_all(objects)
    with case.failing():
        worked = case.succeeds(lambda: prune.prune(Catalog(world.faulty), case.name, rules))
    assert not (worked and run.deleted().tombstones)
    # As if its first writer had only now got through.
    world.store.put(run.commit_key(second), Body.of(world.template[f"commits/{second}.json"]))
    steps, found = case.stored_steps()
    assert (steps, found.step) == ([1, 3], 3)
    case.check_heals([1, 3], 3)
    deleted = run.deleted()
    assert (second in deleted, deleted.tombstones, len(deleted.names)) == (True, frozenset(), 1)
    assert run.attempts_and_format() == ({f"{number:06d}-00000000" for number in range(4, 12)}, True)


@pytest.fixture
def world(request, serve, cleanup, fast_folder, monkeypatch):
    server = request.getfixturevalue(getattr(request, "param", "minio"))
    with serve(store=fast_folder / "template").client() as ckpt:
        saves = [ckpt.save(step, state_at(step), tags=["first"] * (step == 1)).wait() for step in (1, 2, 3)]
    run = fast_folder / "template" / "run"
    template = {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}
    template |= {FOREIGN: b"mine", f"data/{saves[1].id}/{FOREIGN}": b"mine"}
    proxy, bucket = cleanup.enter_context(contextlib.closing(Proxy(server))), server.bucket()
    url = f"{server.scheme}://{bucket}/runs"

    def store_at(env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        (store := open_store(url)).list("")
        return store

    def put_all(objects):
        if server.scheme == "s3":
            server.put_all(bucket, {f"runs/{key}": data for key, data in objects.items()})
        else:
            each(lambda key: store.put(key, Body.of(objects[key])), objects)

    return types.SimpleNamespace(
        template=template,
        put_all=put_all,
        proxy=proxy,
        sidecar=serve(store=url, env=proxy.env),
        # It never saves, so it has only the store to read from.
        reader=serve(store=url, env=server.env),
        store=(store := store_at(server.env)),
        # Last, as a store that is refused reads the variables again.
        faulty=store_at(proxy.env),
    )


def fires(world, operation, number, mode):
    case = Case(world, f"{operation.__name__}-{number}-{re.sub('[^a-z0-9]', '', mode)}", number, mode)
    try:
        operation(case)
    except BaseException as error:
        calls = [line for line in world.proxy.requests if f"/{case.name}/" in line]
        raise AssertionError(f"call {number} ({mode}) failed, among\n" + "\n".join(calls)) from error
    return case.fault.fired


def sweep(world, operation, mode_of):
    """Returns how many calls the operation has."""
    fired = []
    with ThreadPoolExecutor(AT_ONCE) as pool:
        # Until the operation has fewer calls than that.
        while not fired or any(fired[-AT_ONCE:]):
            numbers = range(len(fired) + 1, len(fired) + 1 + AT_ONCE)
            fired += pool.map(lambda number: bool(fires(world, operation, number, mode_of(number))), numbers)
    print(f"{sum(fired)} calls")
    return sum(fired)


WAYS = "before", "after", "from then on"
LEAST_CALLS = {save: 40, restore: 10, rollback: 10, pruning: 20, compacting: 20}


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("turn", range(len(WAYS) if os.environ.get("CKPTD_TEST_WHOLE_SWEEP") else 1))
@pytest.mark.parametrize("operation", LEAST_CALLS)
def test_every_store_call_may_fail(world, operation, turn):
    """The calls take the ways in turn, so three turns give each call every way."""
    assert sweep(world, operation, lambda number: WAYS[(number + turn) % len(WAYS)]) >= LEAST_CALLS[operation]


@pytest.mark.timeout(2400)
@pytest.mark.parametrize("world", ["minio", "gcs", "azurite"], indirect=True)
def test_every_store_call_may_get_a_wrong_answer(world):
    """A wrong answer costs only a try, so one pass can give one to every call."""
    cases = list(itertools.product(LEAST_CALLS, ["empty", "cut short", "web page", "no token", "a proxy's 404"]))
    with ThreadPoolExecutor(3 * AT_ONCE) as pool:
        fired = pool.map(lambda case: fires(world, case[0], EVERY_CALL, case[1]), cases)
        assert all(count >= LEAST_CALLS[operation] // 2 for count, (operation, _) in zip(fired, cases, strict=True))


@pytest.mark.timeout(2400)
def test_one_empty_answer_among_true_ones_deletes_nothing(world):
    assert sweep(world, pruning, lambda number: "empty") >= LEAST_CALLS[pruning]
