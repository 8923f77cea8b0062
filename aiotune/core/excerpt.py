"""Shortens a long message. Its end is kept as well as its start, since the cause is often last."""

OMISSION = "[...]"


def shorten(message: str, characters: int = 2000, lines: int | None = None) -> str:
    """Leave out the middle of a message that has more than so many characters, or lines."""
    if lines is not None and len(parts := message.splitlines()) > lines:
        first = lines // 2
        message = "\n".join([*parts[:first], OMISSION, *parts[len(parts) - (lines - first - 1) :]])
    if len(message) <= characters:
        return message
    half = max((characters - len(OMISSION) - 2) // 2, 1)
    start, end = message[:half], message[-half:]
    # A cut moves to a line break that is near, so that short lines stay whole.
    start = start[: at + 1] if (at := start.rfind("\n")) >= half // 2 else f"{start} "
    end = end[at:] if 0 <= (at := end.find("\n")) < half // 2 else f" {end}"
    return f"{start}{OMISSION}{end}"
