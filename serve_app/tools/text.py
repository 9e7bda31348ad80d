"""Shortening what a tool returns."""


def with_gap(head: str, missing: int, tail: str, unit: str = "characters") -> str:
    return f"{head}\n[… {missing} {unit} left out …]\n{tail}"


def excerpt(text: str, max_characters: int) -> str:
    """Leaves out the middle of a long text. The end is kept because a program's result or error is usually there."""
    if len(text) <= max_characters:
        return text
    tail = max_characters // 4
    return with_gap(text[: max_characters - tail], len(text) - max_characters, text[len(text) - tail :])
