"""The notice that a model reads in place of media, in a tool's result or in a client's message."""

MEDIA = {
    "image": "An image",
    "screenshot": "An image",
    "audio": "A recording",
    "video": "A video",
    "file": "A file",
    "document": "A document",
}
NOTICE_END = " was left out here, because this model reads only text.]"


def media_notice(kind: str) -> str:
    """`kind` is the type of a content part, such as `input_image`. It must contain a key of `MEDIA`."""
    what = next(what for medium, what in MEDIA.items() if medium in kind)
    return f"[{what}{NOTICE_END}"
