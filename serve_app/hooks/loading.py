"""Finding what a hook's import path names, and calling it with a time limit."""

import asyncio
import contextvars
import inspect
import logging
import pkgutil
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from deployments.contracts.errors import SettingsError, cause_of
from serve_app.errors import HookFailed, Refused
from serve_app.settings.hooks import Hook

logger = logging.getLogger("ray.serve")

_threads = ThreadPoolExecutor(64, "hook")
"""A function that hangs keeps its thread, so hooks have their own."""


def imported(place: str, hook: Hook) -> Any:
    try:
        return pkgutil.resolve_name(hook.import_path)
    except Exception as error:
        raise SettingsError(f"`hooks.{place}` names {hook.import_path}, which cannot be imported: {error!r}.") from None


def _local(place: str, hook: Hook) -> Callable[..., Awaitable[Any]]:
    if not callable(target := imported(place, hook)):
        raise SettingsError(f"`hooks.{place}` must name a function, a class or a Serve deployment.")
    try:
        function: Any = target(**hook.args) if inspect.isclass(target) else partial(target, **hook.args)
    except Exception as error:
        raise SettingsError(f"`hooks.{place}` cannot be made from its `args`: {error!r}.") from None
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__):
        call: Callable[..., Awaitable[Any]] = function
        return call

    async def in_thread(*arguments: Any) -> Any:
        run = contextvars.copy_context().run
        result = await asyncio.get_running_loop().run_in_executor(_threads, run, function, *arguments)
        return await result if inspect.isawaitable(result) else result  # A decorator may hide that it is async.

    return in_thread


def _remote(handle: Any) -> Callable[..., Awaitable[Any]]:
    async def call(*arguments: Any) -> Any:
        response = handle.remote(*arguments)
        try:
            return await response
        except asyncio.CancelledError:
            response.cancel()
            raise

    return call


class Step:
    """A hook that is ready to be called. It fails closed: it returns, or raises `Refused` or `HookFailed`."""

    def __init__(self, place: str, hook: Hook, handle: Any | None) -> None:
        self._place = place
        self._timeout_s = hook.timeout_s
        self._call = _remote(handle) if handle else _local(place, hook)

    async def __call__(self, *arguments: Any) -> Any:
        try:
            async with asyncio.timeout(self._timeout_s) as limit:
                return await self._call(*arguments)
        except Exception as error:
            # Ray wraps a deployment's error, and keeps the original as `cause`.
            own = inner if isinstance(inner := getattr(error, "cause", None), Exception) else error
            if isinstance(own, Refused):
                raise Refused(own.message, own.param) from None
            if limit.expired():
                raise self.failure(f"it took more than {self._timeout_s:g} s") from None
            logger.exception("The hook %s failed.", self._place)
            raise self.failure(cause_of(own)) from None

    def failure(self, cause: str) -> HookFailed:
        error = HookFailed("One of the server's own checks could not be made, so the request was stopped.")
        error.cause = f"hooks.{self._place}: {cause}"
        return error
