"""Migrating a database to this release's format.

A migration only adds what an older release can ignore, so that both can run during an upgrade. One that cannot keep to
this must raise `oldest_reader` in the `facts` table, and older releases then refuse the database.
"""

from pathlib import Path

from sqlalchemy import Connection, false, inspect, select, text

from deployments.contracts.errors import SettingsError
from serve_app.store.dialects import Lock, lock
from serve_app.store.groups import alone
from serve_app.store.tables import facts

FORMAT = 3
"""The newest revision in `migrations/versions`."""


@alone
def migrate(connection: Connection) -> dict[str, str]:
    """Applies any missing migrations, and returns the rows of the `facts` table."""
    lock(connection, Lock.MIGRATION)
    found = 0
    if inspect(connection).has_table("format_version"):
        found = int(connection.scalar(text("SELECT version_num FROM format_version")) or 0)
    if found < FORMAT:
        from alembic import command, config  # Slow to import, and seldom needed.

        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
        command.upgrade(settings, str(FORMAT))
    connection.execute(facts.update().where(false()).values(value=""))  # This fails if nothing can be written.
    known = {row.name: row.value for row in connection.execute(select(facts))}
    if int(known["oldest_reader"]) > FORMAT:
        raise SettingsError(f"it has format {found}, which only a newer release of Baton can use")
    return known
