"""Runs actors against one store in memory, a single store call at a time, in an order that a seed chooses."""

import secrets
import threading
import types

from ckptd_service.errors import NotFound, StoreError
from ckptd_service.stores import Store


class MemoryStore(Store):
    """`gate` is given each call's effect, and decides when and whether it happens."""

    url = "memory:"

    def __init__(self, objects, gate=lambda effect: effect()):
        self.objects = objects
        self._gate = gate

    def _get(self, key):
        if key not in self.objects:
            raise NotFound(f"{key} is missing.")
        return self.objects[key]

    def put(self, key, body):
        data = b"".join(bytes(part) for part in body.parts())
        self._gate(lambda: self.objects.__setitem__(key, data))

    def get(self, key):
        return self._gate(lambda: self._get(key))

    def read_into(self, key, offset, into):
        data = self.get(key)[offset : offset + len(into)]
        into[: len(data)] = data
        return len(data)

    def list(self, prefix, after=""):
        def found():
            wanted = (key for key in self.objects if key.startswith(prefix) and key > prefix + after)
            return {key[len(prefix) :]: len(self.objects[key]) for key in wanted}

        return self._gate(found)

    def folders(self, prefix):
        return sorted({key.split("/")[0] for key in self.list(prefix) if "/" in key})

    def delete(self, keys):
        # A batch is not atomic.
        for key in sorted(keys):
            self._gate(lambda key=key: self.objects.pop(key, None))


class Inline:
    """Takes the place of a thread pool."""

    def __init__(self, *args, **options):
        self.map = map

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def submit(self, work):
        """Work that runs beside other work may end before or after it, by the toss of a coin."""
        if secrets.token_hex(1) < "8":
            return types.SimpleNamespace(result=work)
        result = work()
        return types.SimpleNamespace(result=lambda: result)

    def shutdown(self, **options):
        pass


class Crashed(BaseException):
    pass


class Actor:
    """Calls `work(store)` in a thread that moves only when `step` lets it."""

    def __init__(self, objects, work):
        self.done = self.crashed = False
        self.error = None
        self._go, self._parked = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._run, args=(work, MemoryStore(objects, self._gate)), daemon=True).start()
        self._parked.acquire()

    def _run(self, work, store):
        try:
            work(store)
        except (Crashed, StoreError):
            pass
        except BaseException as error:
            self.error = error
        self.done = True
        self._parked.release()

    def _gate(self, effect):
        if not self.crashed:
            self._parked.release()
            self._go.acquire()
        if self.crashed:
            raise Crashed
        return effect()

    def step(self, *, crash=False):
        self.crashed = crash
        self._go.release()
        self._parked.acquire()
        if self.error:
            raise self.error
