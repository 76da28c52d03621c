"""Has a Trainer save on request, and save and stop on SIGTERM. Lightning has no flag for that, so a callback does."""

import contextlib
import importlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from . import packages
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

    class Answer(package.Callback):  # type: ignore[name-defined]
        step = trainer.global_step

        def on_train_batch_end(self, *_: object) -> None:
            # Only once the optimizer has stepped, as gradients are not saved.
            if self.step != trainer.global_step:
                self.step = trainer.global_step
                if listener.should_save(self.step):
                    trainer.save_checkpoint(requested_path(callback))
                listener.exit_if_stopping(self.step)

    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_lightnings_handler(trainer))
        with files.together():
            listener = stack.enter_context(files.connector.listening(exit))
        trainer.callbacks.append(answer := Answer())
        stack.callback(lambda: answer in trainer.callbacks and trainer.callbacks.remove(answer))
        yield
