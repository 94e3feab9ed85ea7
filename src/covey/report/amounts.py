"""Amounts in the report, each in the unit that suits it."""

from covey.model.units import show_duration


def show_time(seconds: float) -> str:
    if 0 < seconds < 1e-3:
        return f"{seconds * 1e6:.3g}µs"
    return f"{seconds * 1e3:.3g}ms" if 0 < seconds < 0.9995 else show_duration(seconds)


def time_unit(seconds: float) -> tuple[str, int]:
    return ("hours", 3600) if seconds >= 7200 else ("minutes", 60) if seconds >= 120 else ("seconds", 1)


def show_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show_share(share: float) -> str:
    return "under 1%" if 0 < share < 0.005 else f"{share:.0%}"
