"""Decides what a model gets of a conversation's media, and takes the files out of it or puts them back."""

from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from deployments.contracts.errors import InvalidRequest
from deployments.contracts.media import Media, Part, media_notice
from deployments.contracts.model import ModelSpec
from deployments.contracts.request import Conversation, Message, media_of
from serve_app.pipeline.media_urls import MediaFetcher, is_url


def _changed(conversation: Conversation, change: Callable[[Media], Part]) -> Conversation:
    def changed(message: Message) -> Message:
        parts = [part if isinstance(part, str) else change(part) for part in message.parts or ()]
        if any(isinstance(part, Media) for part in parts):
            return replace(message, parts=parts)
        return message.with_parts(parts)

    return replace(conversation, messages=[changed(each) if each.parts else each for each in conversation.messages])


def _without_vision(media: Media) -> Part:
    if media.kind == "pdf":
        return media
    if media.param:
        field = media.param.rpartition("[")[0]
        raise InvalidRequest(f"`{field}` is wrong: it has an image, and this model reads only text: no images.", field)
    return media_notice(media.kind)


async def for_model(conversation: Conversation, spec: ModelSpec, fetcher: MediaFetcher) -> Conversation:
    """Each part that is still media afterwards has its file as its source."""
    if spec.vision is None:
        conversation = _changed(conversation, _without_vision)
    messages = conversation.messages
    if not (linked := list(filter(is_url, media_of(messages)))):
        return conversation
    replied = next((place for place in reversed(range(len(messages))) if messages[place].role == "assistant"), 0)
    fetched = await fetcher.fetch(linked, {media.key for media in media_of(messages[replied:])})
    return _changed(conversation, lambda media: fetched[media.key].part(media) if media.key in fetched else media)


def supplier(files: Mapping[str, str], keys: Collection[str]) -> Callable[[Media], Media]:
    """Returns a function that leaves media only a source that is asked for, and only where it first occurs."""
    unsent = set(keys)

    def supplied(media: Media) -> Media:
        source = files[media.key] if media.key in unsent else None
        unsent.discard(media.key)
        return replace(media, source=source)

    return supplied


def with_sources(conversation: Conversation, files: Mapping[str, str], keys: Collection[str]) -> Conversation:
    return _changed(conversation, supplier(files, keys))
