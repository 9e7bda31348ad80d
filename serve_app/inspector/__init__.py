"""The inspector: a web page that shows prompts, raw outputs and the cluster. It uses only the public routes."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

_SCRIPTS = ("page.js", "server.js", "inspection.js", "chat.js", "request.js", "cluster.js", "start.js")
"""They share one scope."""


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def page() -> tuple[str, str]:
    """The page, and a content security policy under which nothing else can run or load."""
    html, style, *scripts = (
        (files(__name__) / name).read_text("utf-8") for name in ("page.html", "page.css", *_SCRIPTS)
    )
    script = "\n".join(scripts)
    html = html.replace("<style></style>", f"<style>{style}</style>").replace(
        "<script></script>", f"<script>{script}</script>"
    )
    policy = (
        f"default-src 'none'; script-src {_allowed(script)}; style-src {_allowed(style)}; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return html, policy
