"""The errors that layoutopt raises. Each message is one line that names the cause."""


class LayoutoptError(Exception):
    """The base of every error that layoutopt raises on purpose."""


class ModelError(LayoutoptError):
    """A model cannot be read, used or written."""


class OptionError(LayoutoptError, ValueError):
    """An option is malformed, or does not fit the model."""


class RunError(LayoutoptError):
    """A model could not be run: the runtime refused it, or no inputs were found that it takes."""


class InternalError(LayoutoptError):
    """A bug in layoutopt. No model is produced."""

    def __init__(self, where: str, cause: object) -> None:
        super().__init__(where, str(cause))  # as they are, so that it can cross between processes

    def __str__(self) -> str:
        where, cause = self.args
        return (
            f"internal error at {where}: {cause}. No model was produced; "
            "please report this, with the model if you can"
        )
