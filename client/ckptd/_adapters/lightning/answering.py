"""Has a Trainer save on request, and save and stop on SIGTERM. Lightning has no flag for that."""

import contextlib
import functools
import importlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ckptd.adapter import Listener, replacing

from . import packages, requested
from .finding import TrainerFiles, requested_path


@contextlib.contextmanager
def _without_lightnings_handler(trainer: Any) -> Iterator[None]:
    """It would stop the ranks without a save. It stays if the script has a handler too."""
    is_unhandled = trainer._signal_connector._original_handlers.get(signal.SIGTERM) == signal.SIG_DFL
    before = signal.getsignal(signal.SIGTERM)
    in_main_thread = threading.current_thread() is threading.main_thread()
    if is_replaced := is_unhandled and in_main_thread and type(before).__name__ == "_HandlersCompose":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        yield
    finally:
        if is_replaced and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, before)


class _Answers:
    """Each comes after any validation, which a resume would otherwise leave out."""

    def __init__(self, trainer: Any, listener: Listener, callback: Any) -> None:
        self._trainer, self._listener, self._callback = trainer, listener, callback
        self._fit, self._answered = trainer.fit_loop, trainer.global_step
        self._is_due = False
        # Where the loaders were a batch ago, if a save waits for that.
        self._before: dict[str, Any] | None = None
        self._exit: SystemExit | None = None

    def _answer(self, *, is_midway: bool) -> None:
        trainer, fit = self._trainer, self._fit
        # Only once the optimizer has stepped, as gradients are not saved.
        if self._answered == trainer.global_step or fit.epoch_loop._should_accumulate():
            return
        self._answered = trainer.global_step
        self._is_due |= self._listener.should_save(self._answered)
        if self._is_due:
            if is_midway and requested.runs_ahead(fit) and self._before is None:
                return
            places = self._before if self._before and is_midway else requested.places(fit)
            with replacing(fit, "ckptd_requested", requested.gather(trainer, places, is_midway=is_midway)):
                trainer.save_checkpoint(requested_path(self._callback))
            self._is_due = False
        self._listener.exit_if_stopping(self._answered)

    def end_batch(self, stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        fit = self._fit
        if not (fit.epoch_loop._is_training_done or (self._trainer.should_stop and fit._can_stop_early)):
            self._answer(is_midway=True)
        # A loader that is a batch ahead is now where the save after the next batch must find it.
        self._before = requested.places(fit) if self._is_due and requested.runs_ahead(fit) else None

    def count_epoch(self, stock: Callable[[], None]) -> None:
        # Lightning's own saves at an epoch's end come before the count too, and its resume expects that.
        try:
            self._answer(is_midway=False)
        except SystemExit as exit:
            # If this epoch is the last, `on_train_end` comes first, as no relaunch would call it.
            self._exit = exit
        stock()

    def unless_stopped(self, stock: Callable[[], None] = lambda: None) -> None:
        if self._exit:
            raise self._exit
        stock()


@contextlib.contextmanager
def answering(files: TrainerFiles, callback: Any) -> Iterator[None]:
    """Around all epochs. The checkpoint goes to the folder of `callback`, where `ckpt_path="last"` finds it."""
    package, fit = packages.package_of(trainer := files.trainer), trainer.fit_loop
    exit = importlib.import_module(f"{package.__name__}.utilities.exceptions").SIGTERMException
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_lightnings_handler(trainer))
        with files.together():
            answers = _Answers(trainer, stack.enter_context(files.connector.listening(exit)), callback)
        stand_ins: list[tuple[Any, str, Callable[..., None]]] = [
            (fit.epoch_loop, "on_advance_end", answers.end_batch),
            (fit.epoch_progress, "increment_completed", answers.count_epoch),
            (fit, "on_advance_start", answers.unless_stopped),
        ]
        for owner, name, stand_in in stand_ins:
            stack.enter_context(replacing(owner, name, functools.partial(stand_in, getattr(owner, name))))
        yield
        answers.unless_stopped()
