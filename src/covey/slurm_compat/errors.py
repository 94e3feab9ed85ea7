"""The exceptions with which a Slurm command ends early."""

# Scripts compare the number, so it is that of the Slurm release which covey follows.
_VERSION = "slurm-covey 22.05.8"


class SlurmError(Exception):
    """A command fails with this message.

    `status` is what Slurm's own command exits with in the same case. `origin` names the script's line or the variable
    that is at fault, if there is one.
    """

    def __init__(self, message: str, status: int = 1, origin: str = "") -> None:
        super().__init__(f"{origin}: {message}" if origin else message)
        self.status = status


class UsageRequested(Exception):
    """A command was asked for its help, which lists `options`, or for its version, if `options` is None."""

    def __init__(self, options: list[str] | None) -> None:
        self._options = options

    def text(self, command: str) -> str:
        """Return what the command prints in answer."""
        if self._options is None:
            return _VERSION
        heading = f"This is covey's {command}. These options have the effect that Slurm gives them:"
        return "\n".join([heading, *(f"  --{name}" for name in self._options)])
