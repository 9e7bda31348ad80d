"""Writing the request log to a file of the operator's choice, without making a request wait for the disk."""

import logging
import queue
from contextlib import suppress
from logging.handlers import QueueListener, WatchedFileHandler
from pathlib import Path

from deployments.contracts.errors import SettingsError
from deployments.telemetry import metrics

MAX_QUEUED_LINES = 10_000


class _Handler(WatchedFileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:  # From opening it again. The listener's thread would end.
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        metrics.DROPPED.labels("log_line").inc()


class LogFile:
    """Replicas can share the file, since each appends whole lines. It is opened again after a rotation."""

    def __init__(self, path: str) -> None:
        file = Path(path).expanduser()
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._handler = _Handler(file, encoding="utf-8")
        except OSError as error:
            raise SettingsError(f"The `request_log` {path} cannot be written: {error.strerror}.") from None
        self._queue: queue.Queue[logging.LogRecord] = queue.Queue(MAX_QUEUED_LINES)
        self._listener = QueueListener(self._queue, self._handler)
        self._listener.start()

    def write(self, text: str) -> None:
        try:
            self._queue.put_nowait(logging.makeLogRecord({"msg": text}))
        except queue.Full:
            metrics.DROPPED.labels("log_line").inc()

    def close(self) -> None:
        """This call blocks until all lines are written."""
        with suppress(queue.Full):
            self._listener.stop()
            self._handler.close()
