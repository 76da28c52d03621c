"""Has a Trainer save on request, and save and stop on SIGTERM. Lightning has no flag for that."""

import contextlib
import importlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from ckptd.adapter import replacing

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


@contextlib.contextmanager
def answering(files: TrainerFiles, callback: Any) -> Iterator[None]:
    """Around all epochs. The checkpoint goes to the folder of `callback`, where `ckpt_path="last"` finds it."""
    package = packages.package_of(trainer := files.trainer)
    exit = importlib.import_module(f"{package.__name__}.utilities.exceptions").SIGTERMException

    fit, answered = trainer.fit_loop, trainer.global_step
    end_batch, count_epoch = fit.epoch_loop.on_advance_end, fit.epoch_progress.increment_completed

    is_due = False
    # Where the loaders were a batch ago.
    before: dict[str, Any] | None = None

    def answer(*, is_midway: bool) -> None:
        nonlocal answered, is_due
        # Only once the optimizer has stepped, as gradients are not saved.
        if answered == trainer.global_step or fit.epoch_loop._should_accumulate():
            return
        answered = trainer.global_step
        is_due |= listener.should_save(answered)
        if is_due:
            if is_midway and requested.runs_ahead(fit) and before is None:
                return
            places = before if before and is_midway else requested.places(fit)
            with replacing(fit, "ckptd_requested", requested.gather(trainer, places, is_midway=is_midway)):
                trainer.save_checkpoint(requested_path(callback))
            is_due = False
        listener.exit_if_stopping(answered)

    # Both come after any validation, which a resume would otherwise leave out.
    def after_batch(*args: Any) -> None:
        nonlocal before
        end_batch(*args)
        if not fit.epoch_loop._is_training_done:
            answer(is_midway=True)
        # A loader that is a batch ahead is now where the save after the next batch must find it.
        before = requested.places(fit) if is_due and requested.runs_ahead(fit) else None

    def after_epoch() -> None:
        # Lightning's own saves at an epoch's end come before the count too, and its resume expects that.
        answer(is_midway=False)
        count_epoch()

    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_lightnings_handler(trainer))
        with files.together():
            listener = stack.enter_context(files.connector.listening(exit))
        stack.enter_context(replacing(fit.epoch_loop, "on_advance_end", after_batch))
        stack.enter_context(replacing(fit.epoch_progress, "increment_completed", after_epoch))
        yield
