"""The hooks of one Ingress replica, and the checks on what they return."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from deployments.contracts.errors import SettingsError
from deployments.contracts.media import text_of
from deployments.contracts.request import Conversation, Message, Request, media_of
from serve_app.errors import Refused, Unauthorized
from serve_app.hooks.loading import Step
from serve_app.hooks.types import Caller, Identity, Reply
from serve_app.settings.application import checked
from serve_app.settings.hooks import HookSettings
from serve_app.settings.sharing import KeyPolicy
from serve_app.telemetry import request_log

_NAME = re.compile(r"\w[\w.@:+|/-]{0,199}")


def current_caller() -> Caller:
    entry = request_log.current.get()
    return Caller(entry.line.key, entry.line.id, entry.line.path) if entry else Caller("", "", "")


def _copied(request: Request) -> Request:
    """Other requests share its messages, and a hook may change them. This also checks every field's type."""
    return msgspec.convert(msgspec.to_builtins(request), Request)


def _with_media(request: Request) -> list[Message]:
    conversations = [item for item in request.inputs if isinstance(item, Conversation)]
    return [message for conversation in conversations for message in conversation.messages if message.parts]


def _reconcile(message: Message, earlier_contents: set[str]) -> None:
    """A vision model reads `parts` and any other `content`, so a change to either must reach both."""
    parts = message.parts or []
    if message.content not in earlier_contents and message.content != text_of(parts):
        text, start, parts = message.content, 0, []
        for media in media_of([message]):
            if (end := text.find(notice := text_of([media]), start)) < 0:
                break
            parts += [text[start:end].strip("\n"), media]
            start = end + len(notice)
        parts = [part for part in (*parts, text[start:].strip("\n")) if part]
    agreed = message.with_parts(parts)
    message.content, message.parts = agreed.content, agreed.parts


class Hooks:
    def __init__(self, settings: HookSettings, handles: Mapping[str, Any]) -> None:
        """`handles` are those of the hooks that are deployments, by their places."""
        steps = {place: Step(place, hook, handles.get(place)) for place, hook in settings.by_place()}
        self.authenticator = steps.get("authenticate")
        self.before = [step for place, step in steps.items() if place.startswith("before")]
        self.after = [step for place, step in steps.items() if place.startswith("after")]
        self.holds_calls = any(hook.hold_calls for hook in settings.after_model)

    async def identity(self, headers: dict[str, str]) -> tuple[str, KeyPolicy]:
        assert self.authenticator
        try:
            found = await self.authenticator(headers)
        except Refused as refusal:
            raise Unauthorized(refusal.message) from None
        if found is None or found is False:
            raise Unauthorized("The request's credentials are not valid.")
        identity = Identity(found) if isinstance(found, str) else found
        if (
            not isinstance(identity, Identity)
            or not isinstance(identity.name, str)
            or not _NAME.fullmatch(identity.name)
        ):
            raise self.authenticator.failure("it must return an `Identity` whose name has letters, digits and .@:+|/-")
        try:
            return identity.name, checked(KeyPolicy, identity.limits, under=("limits",))
        except SettingsError as error:
            raise self.authenticator.failure(str(error)) from None

    async def changed(self, request: Request) -> Request:
        fixed, own = (request.model, request.n, len(request.inputs)), _copied(request)
        for step in self.before:
            contents = {message.content for message in _with_media(own)}
            result = await step(own, current_caller())
            try:
                own = _copied(own if result is None else result)
            except (TypeError, ValueError):
                raise step.failure("it must return a valid `Request`, or None") from None
            if (own.model, own.n, len(own.inputs)) != fixed:
                raise step.failure("it cannot change `model`, `n` or the number of `inputs`")
            for message in _with_media(own):
                _reconcile(message, contents)
        return own

    async def approve(self, reply: Reply) -> None:
        for step in self.after:
            if (verdict := await step(reply, current_caller())) is False:
                raise Refused("The reply was refused.")
            if verdict is not None and verdict is not True:
                raise step.failure("it must return None to approve, or raise `Refused`")
