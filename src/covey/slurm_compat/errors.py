"""What a stand-in says when it gives up."""


class SlurmError(Exception):
    """`status` is what Slurm's own command exits with. `where` is a script's line, or a variable."""

    def __init__(self, message: str, status: int = 1, where: str = "") -> None:
        super().__init__(f"{where}: {message}" if where else message)
        self.status = status


class Usage(Exception):
    """The command was asked for its help or its version."""

    def __init__(self, options: list[str] | None) -> None:
        self._options = options

    def text(self, name: str) -> str:
        if self._options is None:
            return "slurm-covey 22.05.8"  # Scripts compare the number. It is that of the Slurm which covey follows.
        return "\n".join(
            [f"This is covey's {name}. These options have the effect that Slurm gives them:", *self._options]
        )
