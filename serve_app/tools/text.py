"""Bounding what a tool returns."""


def with_gap(head: str, missing: int, tail: str, unit: str = "characters") -> str:
    return f"{head}\n[… {missing} {unit} left out …]\n{tail}"


def excerpt(text: str, most: int) -> str:
    """The end is kept too, since that is where a program's result or error stands."""
    if len(text) <= most:
        return text
    tail = most // 4
    return with_gap(text[: most - tail], len(text) - most, text[len(text) - tail :])
