"""Hands each request that has ended to the log, the list of recent failures and the recorder."""

import asyncio
import logging

import msgspec

from serve_app.recording.recorder import Recorder
from serve_app.settings.application import Settings
from serve_app.telemetry.capture import Capture
from serve_app.telemetry.failures import RecentFailures
from serve_app.telemetry.log_file import LogFile
from serve_app.telemetry.request_log import Line

logger = logging.getLogger("ray.serve")


class RequestLog:
    def __init__(self, settings: Settings, recorder: Recorder, failures: RecentFailures) -> None:
        self.with_ids = settings.log_token_ids
        self._recorder = recorder
        self._failures = failures
        self._file = LogFile(settings.request_log) if settings.request_log else None

    def capture(self, key: str) -> Capture | None:
        return self._recorder.capture(key)

    def write(self, line: Line, api: str, capture: Capture | None) -> None:
        text = msgspec.json.encode(line).decode()
        if self._file:
            self._file.write(text)
        else:
            logger.info("request %s", text)
        if line.problem and (api != "other" or line.status >= 500) and line.status != 401:
            self._failures.add(line)
        if capture:
            self._recorder.add(line, api, capture)

    async def close(self) -> None:
        await self._recorder.saved(5)
        file, self._file = self._file, None
        if file:
            await asyncio.to_thread(file.close)
