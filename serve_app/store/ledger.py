"""Adds up this replica's usage in memory, and saves the totals every second. No request waits for that."""

import asyncio
import logging
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

from deployments.contracts.events import Usage
from serve_app.store import usage
from serve_app.store.database import Database
from serve_app.store.errors import StoreError
from serve_app.store.spool import Spool, left_behind
from serve_app.store.usage import UsageRow, this_hour
from serve_app.telemetry import by_key

logger = logging.getLogger("ray.serve")

SAVE_S = 1.0
_SAVES_PER_SEARCH = 5


class Ledger:
    def __init__(self, database: Database | None, spool_folder: Path | None) -> None:
        self._database = database
        self._writer = uuid.uuid4().hex
        self._rows: dict[tuple[int, str, str, str], UsageRow] = {}
        self._unsaved: dict[tuple[int, str, str, str], UsageRow] = {}
        self._spool: Spool | None = None
        try:
            self._spool = Spool(spool_folder, self._writer) if database and spool_folder else None
        except OSError as error:
            logger.warning("If this replica is killed, its last second of usage is lost: %s", error)

    def charge(self, key: str, model: str, requests: int, used: Usage) -> None:
        by_key.count_tokens(key, model, used)
        if self._database:
            place = this_hour(), key, model, self._writer
            row = (self._rows.get(place) or UsageRow(*place)).plus(used, requests=requests)
            self._rows[place] = self._unsaved[place] = row
            if self._spool:
                self._spool.append(row)

    async def keep(self) -> None:
        for saves in count():
            with suppress(StoreError):
                await self.save()
                if not saves % _SAVES_PER_SEARCH:
                    await self._save_others()
            if self._spool:
                self._spool.shorten(self._unsaved.values())
            await asyncio.sleep(SAVE_S)

    async def save(self) -> None:
        if self._database and (rows := list(self._unsaved.values())):
            await self._database.write(usage.save_totals, rows)
            for row in rows:
                if self._unsaved.get(row.place) is row:
                    del self._unsaved[row.place]
            since = this_hour() - 24 * usage.HOUR_S  # A clock that is set back must still find its hour's total.
            self._rows = {place: row for place, row in self._rows.items() if row.hour >= since}

    async def close(self) -> None:
        with suppress(StoreError):
            await self.save()
        spool, self._spool = self._spool, None
        if spool:
            spool.close(is_saved=not self._unsaved)

    async def _save_others(self) -> None:
        if self._spool and self._database:
            for path in self._spool.others():
                with suppress(OSError), left_behind(path) as rows:
                    await self._database.write(usage.save_totals, rows)
