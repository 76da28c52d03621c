"""When a signal handler that has been put off runs."""

import os
import signal
import threading

import pytest

from ckptd import _interrupts


@pytest.fixture
def handled(monkeypatch):
    monkeypatch.setattr(_interrupts, "_LONGEST", 1000.0)
    before = signal.signal(signal.SIGUSR2, lambda *_: event.set())
    yield (event := threading.Event())
    signal.signal(signal.SIGUSR2, before)


def wait_after_a_signal(handled):
    signal.raise_signal(signal.SIGUSR2)
    lock = threading.Lock()
    lock.acquire()
    threading.Thread(target=lambda: (handled.wait(20), lock.release())).start()
    lock.acquire()
    return handled.is_set()


def test_a_signal_that_came_before_a_wait_is_handled_during_it_and_is_sent_only_once(handled):
    """An event loop runs its callback each time that the signal is sent, so the ticks need a signal of their own."""
    read, write = os.pipe2(os.O_NONBLOCK)
    before = signal.set_wakeup_fd(write)
    try:
        assert _interrupts.run(lambda: wait_after_a_signal(handled))
        assert os.read(read, 4096).count(signal.SIGUSR2) == 1
    finally:
        signal.set_wakeup_fd(before)
        os.close(read)
        os.close(write)


def test_a_function_that_is_busy_is_not_taken_for_one_that_waits(handled, monkeypatch):
    """It stands for a save in the middle of its copies, or for gRPC between taking a lock and its `try`."""
    monkeypatch.setattr(_interrupts._Deferral, "_tick", lambda *_: None)

    def work():
        signal.raise_signal(signal.SIGUSR2)
        signal.raise_signal(signal.SIGURG)
        signal.raise_signal(signal.SIGURG)
        return handled.is_set()

    assert not _interrupts.run(work)
    assert handled.is_set()
