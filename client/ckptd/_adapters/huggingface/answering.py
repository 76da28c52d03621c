"""Has a Trainer save on request, and save and stop on SIGTERM."""

import contextlib
import functools
from typing import Any

from ckptd.adapter import Connector, Listener, replacing


class Answering(contextlib.ExitStack):
    """Around one call of `train`. It listens once training begins, unless the Trainer is set never to save."""

    def __init__(self, trainer: Any, connector: Connector) -> None:
        super().__init__()
        self._trainer, self._connector, handler = trainer, connector, trainer.callback_handler
        self._listener: Listener | None = None
        self._begin, self._on_save, self._end_epoch = handler.on_train_begin, handler.on_save, handler.on_epoch_end
        self._end_step = trainer._maybe_log_save_evaluate
        self._is_due = self._epoch_has_ended = False
        self.enter_context(replacing(trainer, "_run_epoch", functools.partial(self._unless_done, trainer._run_epoch)))
        if trainer.args.save_strategy != "no":
            self.enter_context(replacing(handler, "on_train_begin", self._on_train_begin))
            self.enter_context(replacing(handler, "on_save", self._after_save))
            self.enter_context(replacing(handler, "on_epoch_end", self._on_epoch_end))
            self.enter_context(replacing(trainer, "_maybe_log_save_evaluate", self._after_step))

    def _unless_done(self, run_epoch: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer looks at `max_steps` only after a step, so a resume from the last would take one more."""
        if self._trainer.state.global_step < self._trainer.state.max_steps:
            run_epoch(*args, **kwargs)
        else:
            self._trainer.control.should_training_stop = True

    def _on_train_begin(self, *args: Any) -> Any:
        control = self._begin(*args)
        self._listener = self._listener or self.enter_context(self._connector.listening())
        return control

    def _after_save(self, *args: Any) -> Any:
        self._is_due = False
        return self._on_save(*args)

    def _on_epoch_end(self, *args: Any) -> Any:
        self._epoch_has_ended = True
        return self._end_epoch(*args)

    def _waits_for_epochs_end(self) -> bool:
        """An epoch's last step comes by twice, and is evaluated the second time. A resume would not make that up."""
        has_ended, self._epoch_has_ended, control = self._epoch_has_ended, False, self._trainer.control
        is_last = self._trainer.state.epoch % 1 == 0 or control.should_epoch_stop or control.should_training_stop
        return is_last and not has_ended

    def _after_step(self, *args: Any, **kwargs: Any) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        listener = None if self._waits_for_epochs_end() else self._listener
        self._is_due = listener is not None and listener.should_save(step)
        trainer.control.should_save |= self._is_due
        self._end_step(*args, **kwargs)
        if self._is_due:
            # With save_strategy="best", an evaluation has taken the flag back.
            trainer.control.should_save = True
            self._end_step(*args, **kwargs)
        if listener:
            listener.exit_if_stopping(step)
