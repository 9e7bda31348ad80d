"""A call for a reply with images. It names them by key, and brings the pixels that Generate turns out to lack."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection

from msgspec.structs import replace

from deployments.contracts.errors import BatonError, MissingMedia
from deployments.contracts.events import PostprocessItem
from deployments.contracts.prompt import Prompt
from deployments.contracts.steps import Accepted
from deployments.transport.channel import Sink
from deployments.transport.resumable import Cancellable

logger = logging.getLogger("ray.serve")


class CallWithImages:
    """A miss may also come in mid-reply, when Postprocess resumes it on another replica. The sink sees none."""

    def __init__(
        self,
        start: Callable[[Prompt, Sink[PostprocessItem]], Cancellable],
        remainder: Callable[[], Prompt],
        fetch: Callable[[Collection[str]], Awaitable[dict[str, bytes]]],
        prompt: Prompt,
        sink: Sink[PostprocessItem],
    ) -> None:
        self._start = start
        self._remainder = remainder
        self._fetch = fetch
        self._sink = sink
        self._keys = {image.key for image in prompt.images}
        self._pixels = prompt.pixels
        self._is_admitted = prompt.is_admitted
        self._misses = 0
        self._attempt: Cancellable | asyncio.Task[None] | None = start(prompt, self)

    def cancel(self) -> None:
        if self._attempt is not None:
            self._attempt.cancel()
            self._attempt = None
            del self._start, self._remainder, self._fetch, self._sink  # As in `ResumableCall`, these form cycles.

    def put(self, item: PostprocessItem) -> None:
        self._is_admitted = self._is_admitted or isinstance(item, Accepted)
        self._sink.put(item)

    def end(self, error: BatonError | None) -> None:
        if not isinstance(error, MissingMedia):
            sink, self._attempt = self._sink, None
            del self._start, self._remainder, self._fetch, self._sink
            sink.end(error)
        elif self._misses == 2:
            self.end(BatonError("The images could not be brought to the model."))
        else:  # After a second miss the call may be going from replica to replica, so it takes all images along.
            self._misses += 1
            wanted = self._keys.intersection(error.keys) if self._misses == 1 else self._keys
            self._attempt = asyncio.create_task(self._repair(wanted - self._pixels.keys()))

    async def _repair(self, keys: set[str]) -> None:
        try:
            self._pixels = self._pixels | await self._fetch(keys)
            prompt = replace(self._remainder(), pixels=self._pixels, is_admitted=self._is_admitted)
            self._attempt = self._start(prompt, self)
        except BatonError as error:
            self.end(error)
        except Exception:
            logger.exception("A prompt's images could not be prepared again.")
            self.end(BatonError("The images could not be brought to the model."))
