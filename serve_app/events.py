"""The events that the APIs' writers yield, before any transport has framed them.

An event is a pair of its name and its payload. Server-sent events, a collected body and a background run's event log
are all made from these pairs.
"""

from typing import Any

import msgspec

Fields = dict[str, Any]

ApiEvent = tuple[bytes, Fields | bytes]
"""The name is empty in an API whose events have none. The payload is a JSON object, which may be encoded already."""
EncodedEvent = tuple[bytes, bytes]
"""An `ApiEvent` whose payload is encoded."""

UNNAMED = b""

KEEP_ALIVE_S = 7.5
"""A stream gets a keep-alive after each period of this length without an event, so no silence lasts twice as long."""

PLACEHOLDER = "\0placeholder"

encode_json = msgspec.json.Encoder().encode


def named(payload: Fields) -> ApiEvent:
    """The event for a payload, named after its `type`."""
    return payload["type"].encode(), payload


def fields_of(event: ApiEvent) -> Fields:
    fields: Fields = msgspec.json.decode(event[1]) if isinstance(event[1], bytes) else event[1]
    return fields


def split_at_placeholder(encoded: bytes) -> tuple[bytes, bytes]:
    """Returns the JSON before and after the last `PLACEHOLDER`.

    Most events differ from the previous one only in their text. A writer encodes one such event with the placeholder
    as its text, and then writes each token by putting its encoded text between the two halves.
    """
    before, _, after = encoded.rpartition(encode_json(PLACEHOLDER))
    return before, after
