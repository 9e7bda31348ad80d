"""Bounding what a tool returns."""


def with_gap(head: str, missing: int, tail: str, unit: str = "characters") -> str:
    return f"{head}\n[… {missing} {unit} left out …]\n{tail}"


def excerpt(text: str, max_characters: int) -> str:
    """The end is kept too, since that is where a program's result or error stands."""
    if len(text) <= max_characters:
        return text
    tail = max_characters // 4
    return with_gap(text[: max_characters - tail], len(text) - max_characters, text[len(text) - tail :])
