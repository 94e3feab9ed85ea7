"""Formats the report's times, numbers and shares, each in the unit that suits its size."""

from covey.model.units import show_duration


def show_time(seconds: float) -> str:
    """Return a duration as text, in microseconds or milliseconds if it is under a second."""
    if 0 < seconds < 1e-3:
        return f"{seconds * 1e6:.3g}µs"
    if 0 < seconds < 0.9995:  # More would be rounded to 1,000 ms.
        return f"{seconds * 1e3:.3g}ms"
    return show_duration(seconds)


def time_unit(seconds: float) -> tuple[str, int]:
    """Return the name of the unit in which to give this much time, and that unit's length in seconds."""
    if seconds >= 2 * 3600:
        return "hours", 3600
    if seconds >= 2 * 60:
        return "minutes", 60
    return "seconds", 1


def show_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show_share(share: float) -> str:
    """Return a fraction as a whole percentage. Only a fraction that is exactly zero is shown as 0%."""
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"
