"""Framing events, and reading them back from a background run's event log."""

from serve_app.events import PLACEHOLDER, UNNAMED, encode_json, named, split_at_placeholder
from serve_app.http.sse import frame
from serve_app.runs.event_log import decode_events, encode_events

AWKWARD = 'a\n\nevent: b\ndata: 100% "c" 🌊'


def test_an_event_is_framed_alike_whether_or_not_its_payload_is_encoded():
    assert (
        frame([named({"type": "ping"}), (b"ping", b'{"type":"ping"}')]) == b'event: ping\ndata: {"type":"ping"}\n\n' * 2
    )
    assert frame([(UNNAMED, {"a": "\n"}), (UNNAMED, b'{"a":"\\n"}')]) == b'data: {"a":"\\n"}\n\n' * 2


def test_a_template_is_split_at_its_text_even_if_a_client_sent_the_placeholder():
    before, after = split_at_placeholder(encode_json({"id": PLACEHOLDER, "text": PLACEHOLDER, "usage": None}))
    assert before + encode_json(AWKWARD) + after == encode_json({"id": PLACEHOLDER, "text": AWKWARD, "usage": None})


def test_the_event_log_gives_back_events_whose_text_looks_like_its_delimiters():
    events = [(b"delta", encode_json({"delta": AWKWARD})), (b"done", b"{}")]
    assert decode_events(encode_events(events)) == events
    assert decode_events(encode_events([])) == []
