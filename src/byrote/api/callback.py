"""`byrote.MonitorCallback`."""

from typing import Any

from byrote.api.monitor import Monitor
from byrote.errors import InputError

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError("MonitorCallback requires Lightning. Install it with: pip install lightning") from error


class MonitorCallback(Callback):
    """A Lightning callback that runs a `Monitor` on rank 0, logs its metrics, and stops the training when it says so.

    Args:
        model: The pipeline or `Denoiser` that shares the weights under training.
        train: The training set.
        holdout: Real data that the model never sees.
        every_n_steps: Number of optimizer steps between checks.
        stop: Whether to stop the training once `Monitor.should_stop` is true.
        **options: Keyword arguments of `Monitor`.

    Attributes:
        monitor: The `Monitor`, on rank 0, from the first check on. By then the model is on its device.

    Example:
        ```python
        callback = byrote.MonitorCallback(pipe, "photos", trigger="sks dog", out="monitor")
        trainer = lightning.Trainer(callbacks=[callback])
        ```
    """

    def __init__(
        self,
        model: Any,
        train: Any,
        holdout: Any = None,
        *,
        every_n_steps: int = 250,
        stop: bool = True,
        **options: Any,
    ) -> None:
        if every_n_steps < 1:
            raise InputError(f"every_n_steps must be at least 1, got {every_n_steps}.")
        self._arguments, self._options = (model, train, holdout), options
        self._interval, self._stop, self._last_step = every_n_steps, stop, 0
        self.monitor: Monitor | None = None

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Check the model. Under gradient accumulation, several batches end at one step, which is checked once."""
        if (step := trainer.global_step) % self._interval or step == self._last_step:
            return
        self._last_step, should_stop = step, False
        if trainer.is_global_zero:
            self.monitor = self.monitor or Monitor(*self._arguments, **self._options)
            metrics = self.monitor.check(step)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step)
            should_stop = self._stop and self.monitor.should_stop
        trainer.should_stop |= trainer.strategy.broadcast(should_stop)
