"""Decides which tool a call names, and which id the client gets for the call."""

import hashlib
import re
from collections.abc import Callable

from deployments.contracts.prompt import Prompt
from deployments.families.calls import NINE_CHARACTERS, Calls, id_in_name
from deployments.postprocess.parser.parts import ParsedCall

_NAME = re.compile(r"[\w.\-]{1,128}")
_DECORATED = re.compile(r"(?:functions\.)?(.*?)(?::\d+)?")
_AFTER_NAME = re.compile(r"[:_]?\d*|json")


class ToolNames:
    def __init__(self, syntax: Calls, prompt: Prompt, salt: Callable[[], bytes]) -> None:
        self.tools = {tool.name: tool.parameters for tool in prompt.constraints.callable(prompt.tools)}
        self.native = {tool.native: tool.name for tool in prompt.tools if tool.native}
        self._ids = syntax.ids
        self._index = prompt.past_calls
        self._salt = salt
        self._given: set[str] = set()

    def resolve(self, header: str) -> str | None:
        """Return the tool's name in a header such as `functions.f:0`, or None if the header holds no name.

        A name that was not offered is returned too, so that the client can refuse the call.
        """
        header = header.strip()
        if header in self.tools:
            return header
        if len(header) > 256 or (decorated := _DECORATED.fullmatch(header)) is None:
            return None
        name = decorated[1]
        if name in self.tools:
            return name
        if self._ids == "in_name" and name != header and ":" in header:
            return name if _NAME.fullmatch(name) else None
        # The header has lost its punctuation, or has its content type glued on.
        rest = re.sub("^functions[._]?", "", header)
        if rest != header:
            for known in sorted(self.tools, key=len, reverse=True):
                if rest.startswith(known) and _AFTER_NAME.fullmatch(rest, len(known)):
                    return known
        elif self._ids == "in_name":
            # The model imitated an id of another form, which holds no name. Only a single tool leaves no doubt.
            return next(iter(self.tools)) if len(self.tools) == 1 and _NAME.fullmatch(header) else None
        return name if _NAME.fullmatch(name) else None

    def new_call(self, name: str, written_id: str = "") -> ParsedCall:
        index, self._index = self._index, self._index + 1
        if self._ids == "in_name":
            return ParsedCall(id_in_name(name, index), name)
        digest = hashlib.sha256(b"%d:%s" % (index, self._salt())).hexdigest()
        if self._ids == "none":
            return ParsedCall(f"call_{digest[:24]}", name)
        call_id = written_id if NINE_CHARACTERS.fullmatch(written_id) and written_id not in self._given else digest[:9]
        self._given.add(call_id)
        return ParsedCall(call_id, name)
