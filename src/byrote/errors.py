"""Exceptions whose messages are addressed to the user."""


class InputError(ValueError):
    """An argument, file or output directory cannot be used.

    The message names the input, the cause and the fix. The command line prints it and exits with status 2.

    Example:
        >>> import byrote
        >>> try:
        ...     byrote.read_result("no-such-directory")
        ... except byrote.InputError as error:
        ...     print("no-such-directory" in str(error))
        True
    """


class MissingCapabilityError(InputError):
    """A model lacks a capability that the operation requires.

    Capabilities include a null condition, a text encoder, a decoder and differentiable prompt embeddings. For
    example, `byrote.scan` raises it for an unconditional model.
    """


class UnusableCheckpointError(InputError):
    """One checkpoint cannot be evaluated, for example because it is truncated or has diverged.

    A sweep catches it, lists the checkpoint in `SweepResult.skipped`, and continues with the others.
    """


class OutputError(InputError):
    """An output file cannot be written, for example because the disk is full."""


class DirectoryTakenError(InputError):
    """The output directory is locked by another process, or holds files that this run must not replace."""


class StaleCalibrationError(InputError):
    """A calibration does not match the model or detector that it is used with.

    It is raised when a stored calibration is loaded, and when the weights, LoRA, resolution or schedule behind a
    `Scanner` or `Guard` change later. Undo the change, or calibrate again on benign prompts.
    """


class MitigationError(RuntimeError):
    """The embedding of a prompt whose mitigation failed was requested.

    `Guard.__call__`, `MitigationResult.pipeline_kwargs` and `MitigationResult.save` raise it rather than return
    an embedding that may generate a memorized image. To avoid it, check for the status "failed" in
    `MitigationResult.prompts` first. `Guard.__call__` also raises it rather than return a copy of a training image.
    """
