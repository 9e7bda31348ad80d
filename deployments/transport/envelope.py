"""The messages that replicas exchange, as MessagePack. Every call between stages travels in a `Call`."""

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from deployments.contracts.base import Tolerant
from deployments.contracts.calls import Method
from deployments.contracts.capacity import Demand
from deployments.contracts.errors import ERRORS_BY_NAME, BatonError, Unavailable

Item = TypeVar("Item")
Body = TypeVar("Body", bound=Struct)

VERSION = 1
"""Raise it when the meaning of an existing field changes. Adding a field needs no new version: see `contracts.base`.

A replica serves calls of its own version and of every earlier one. `tests/transport/recorded/` has samples of each.
"""

encode = msgspec.msgpack.Encoder().encode

_JSON_EXTENSION = 0
_EXTENSION_MARKERS = frozenset([*range(0xC7, 0xCA), *range(0xD4, 0xD9)])
"""The first byte of a MessagePack extension value is one of these."""


class Call(Tolerant, kw_only=True):
    id: int = 0
    """Unique among the calls of one caller. The channel sets it."""
    version: int
    method: str
    model: str
    body: Raw
    """From `pack`. It is decoded apart from its frame, so that a body which cannot be read fails only its own call."""
    external_spec: bytes | None = None
    """The encoded `ModelSpec` of a model in another Serve application, which the callee was not started with."""
    trace: dict[str, str] = field(default_factory=dict)
    """The caller's span, as W3C headers."""
    request_id: str = ""
    """The id in Ingress's request log, for the callee's own log."""
    tenant: str | None = None
    """The name of the API key, if the server has several."""

    def take_body(self, kind: type[Body]) -> Body:
        """Unpack the body and let go of it, since it holds its whole frame in memory for as long as the call runs."""
        packed, self.body = self.body, Raw()
        return unpack(packed, kind)


class CallerFrame(Tolerant):
    """What a caller has gathered for one replica during a turn of its event loop. An empty one is a heartbeat."""

    calls: list[Call] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)


class CallFailure(Tolerant):
    classes: list[str]
    """The error's class and then its base classes, so that an older caller finds one that it knows."""
    message: str
    param: str | None = None
    cause: str = ""

    @classmethod
    def of(cls, error: BatonError) -> "CallFailure":
        classes = [kind.__name__ for kind in type(error).__mro__ if issubclass(kind, BatonError)]
        # An error can quote a template's text, and MessagePack cannot carry half a surrogate pair.
        message, param = (text and text.encode(errors="replace").decode() for text in (error.message, error.param))
        return cls(classes, message or "", param, error.cause)

    def error(self) -> BatonError:
        known = (ERRORS_BY_NAME[name] for name in self.classes if name in ERRORS_BY_NAME)
        error = next(known, BatonError)(self.message, self.param)
        error.cause = self.cause
        return error


class CalleeFrame(Struct, Generic[Item], array_like=True):
    """What a replica has gathered for one caller during a turn of its event loop. An empty one is a heartbeat."""

    call_ids: list[int] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)
    """Each belongs to the call at the same place in `call_ids`."""
    ended: list[tuple[int, CallFailure | None]] = field(default_factory=list)
    """The calls that are over once the items have been delivered."""
    other_calls: int = 0
    """How many calls the replica holds for its other callers."""
    is_draining: bool = False
    is_lingering: bool = False
    """Whether a draining replica still takes the next turns of its resident conversations."""
    demand: Demand | None = None
    """A new report from a replica that schedules conversations. One comes at least with each heartbeat."""


def new_call(
    method: Method,
    model: str,
    body: Struct,
    external_spec: bytes | None,
    trace: dict[str, str],
    request_id: str = "",
    tenant: str | None = None,
) -> Call:
    return Call(
        version=VERSION,
        method=method,
        model=model,
        body=pack(body),
        external_spec=external_spec,
        trace=trace,
        request_id=request_id,
        tenant=tenant,
    )


def pack(body: Struct) -> Raw:
    try:
        return Raw(encode(body))
    except OverflowError:  # A client's JSON, such as a tool's schema, may hold an integer of more than 64 bits.
        return Raw(encode(msgspec.msgpack.Ext(_JSON_EXTENSION, msgspec.json.encode(body))))


def unpack(packed: Raw, kind: type[Body]) -> Body:
    data: Any = packed
    try:
        if memoryview(data)[0] in _EXTENSION_MARKERS:
            return msgspec.json.decode(msgspec.msgpack.decode(data, type=msgspec.msgpack.Ext).data, type=kind)
        return msgspec.msgpack.decode(data, type=kind)
    except msgspec.ValidationError as error:
        raise incompatible(str(error)) from None


def incompatible(cause: str) -> Unavailable:
    """It is an `Unavailable` because the same request succeeds once the upgrade is over."""
    return Unavailable(f"Two stages run different releases of Baton, and one cannot read the other's message: {cause}.")
