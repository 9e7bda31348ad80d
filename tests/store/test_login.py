"""What a PostgreSQL URL means, and which failures to log in are final."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import AsyncExitStack
from urllib.parse import quote

import pytest
from sqlalchemy import text

from deployments.contracts.errors import SettingsError
from serve_app.store.database import Database
from serve_app.store.errors import StoreDown
from serve_app.store.postgresql.connection import connect
from serve_app.store.postgresql.parameters import read_url
from tests.support.postgres import PASSWORD, Postgres
from tests.support.stores import opened

APP = f"app:{quote(PASSWORD)}"
FACTS = {
    "user": "current_user",
    "database": "current_database()",
    "tls": "(SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid())",
    "local": "inet_client_addr() IS NULL",
}


@pytest.fixture(scope="module")
def server():
    """It speaks German where its translations are installed, so nothing here can rest on the words of its errors."""
    language = {"env": {"LANGUAGE": "de"}, "lc_messages": "C.UTF-8"} if sys.platform == "linux" else {}
    with Postgres(tls=True, **language) as server:
        server.sql("CREATE DATABASE shop")
        server.sql("CREATE USER odd PASSWORD 'a?b#c[d]:e+f'; CREATE USER \"me@corp\" PASSWORD 'a@b/c%'")
        server.sql("CREATE USER crowded PASSWORD 'hush' CONNECTION LIMIT 0")
        yield server


@pytest.fixture
def spelled(server, monkeypatch, tmp_path):
    """Fills a URL in, and sets the variables before it."""
    for name in [name for name in os.environ if name.startswith("PG")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    service = f"host=127.0.0.1\nport={server.port}\n"
    (tmp_path / ".pg_service.conf").write_text(f"[plain]\n{service}dbname=shop\n[shop]\n{service}database = shop\n")
    (tmp_path / "passwords").touch(0o600)
    (tmp_path / "passwords").write_text(f"*:*:shop:app:{PASSWORD}\nlocalhost:*:*:odd:a?b#c[d]\\:e+f\n")
    shutil.copyfile(server.client_key, tmp_path / "mounted.key")
    (tmp_path / "mounted.key").chmod(0o644)
    (tmp_path / "both.pem").write_bytes(server.client_certificate.read_bytes() + server.client_key.read_bytes())

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        places = {"app": APP, "at": f"127.0.0.1:{server.port}", "down": f"127.0.0.1:{closed.getsockname()[1]}"}
        places |= {"s": server, "home": tmp_path, "socket": quote(str(server.folder), safe="")}

        def fill(spelling):
            *variables, url = spelling.format(**places).split(" ")
            for variable in variables:
                monkeypatch.setenv(*variable.split("=", 1))
            return f"postgresql:{url}"

        yield fill


MEANINGS = {
    "//{app}@{at}/shop": {"user": "app", "database": "shop", "tls": "TLSv1.3"},
    "//{app}@{at}/shop?sslmode=disable&application_name=a+b": {"tls": None, "application_name": "a b"},
    "//me%40corp:a%40b%2Fc%25@{at}/sh%6Fp": {"user": "me@corp", "database": "shop"},
    "//{at}?user=me@corp&password=a@b/c%25&database=shop": {"user": "me@corp", "database": "shop"},
    "//{app}@{at}/shop?dbname=postgres&user=baton&host={down}": {"user": "app", "database": "shop"},
    "//{app}@{at}/shop?sslmode=&work_mem=1MB&work_mem=2MB#note": {"work_mem": "2MB"},
    "//{app}@{at}/shop?search_path=a,%20%22b%5Cc%22&my.own=1": {"search_path": 'a, "b\\c"', "my.own": "1"},
    "//{app}@{at}/shop?options=-c+work_mem%3D3MB+-c+jit%3Don&jit=off": {"work_mem": "3MB", "jit": "off"},
    "//{app}@{at}/shop?TimeZone=Asia/Tokyo": {"timezone": "Asia/Tokyo"},
    "//{app}@{down},{at}/shop?target_session_attrs=read-write": {"database": "shop"},
    "//{app}@/shop?host={down},{at}": {"database": "shop"},
    "//baton@{socket}:{s.port}/shop": {"local": True},
    "///shop?user=baton&host={s.folder}&port={s.port}&sslmode=require": {"local": True},
    "///shop?user=baton&host={s.folder}/.s.PGSQL.{s.port}": {"local": True},
    "//baton@?service=shop": {"database": "shop"},
    "//app@{at}/shop?passfile={home}/passwords": {"user": "app"},
    "//odd@{socket}:{s.port}/shop?passfile={home}/passwords": {"user": "odd"},
    "PGHOST=127.0.0.1 PGPORT={s.port} PGUSER=odd PGPASSWORD=a?b#c[d]:e+f PGDATABASE=shop //": {"user": "odd"},
    "PGHOST={at} PGCLIENTENCODING=LATIN1 LOGNAME=baton ///shop": {"user": "baton", "client_encoding": "UTF8"},
    "PGPORT={s.port} //{app}@{down},localhost/shop": {"database": "shop"},
    "PGHOST={down} //baton@?service=shop": {"database": "shop"},
    "//{app}@localhost:{s.port}/shop?sslmode=verify_full&sslrootcert={s.certificate}": {"tls": "TLSv1.3"},
    "//{app}@{at}/shop?ssl_max_protocol_version=TLSv1_2": {"tls": "TLSv1.2"},
    "//certified@{at}/shop?sslmode=require&sslcert={s.client_certificate}&sslkey={home}/mounted.key": {"local": False},
    "//certified@{at}/shop?sslmode=require&sslcert={home}/both.pem": {"user": "certified"},
    # From here on, what only libpq can do.
    "//{app}@{at}/shop?sslmode=require&channel_binding=require": {"tls": "TLSv1.3"},
    "//{app}@{at}/shop?ssl=true&gssencmode=disable&require_auth=scram-sha-256&": {"tls": "TLSv1.3"},
    "//{app}@localhost:{s.port}/shop?hostaddr=127.0.0.1&load_balance_hosts=random": {"database": "shop"},
    "SSL_CERT_FILE={s.certificate} //{app}@localhost:{s.port}/shop?sslrootcert=system": {"tls": "TLSv1.3"},
    "//odd:a?b#c[d]:e+f@{at}/shop": {"user": "odd"},
    "PGOPTIONS=-cwork_mem=5MB PGAPPNAME=x //{app}@{at}/shop?jit=off": {"work_mem": "5MB", "application_name": "x"},
    "PGSERVICE=plain //baton@": {"database": "shop"},
}


@pytest.mark.parametrize(("spelling", "meaning"), MEANINGS.items(), ids=list(MEANINGS))
def test_a_url_means(spelled, spelling, meaning):
    query = "SELECT " + ", ".join(FACTS.get(name, f"current_setting('{name}')") for name in meaning)
    with connect(spelled(spelling)) as connection:
        assert connection.execute(query).fetchone() == tuple(meaning.values())


@pytest.mark.parametrize(
    ("spelling", "hosts", "ports"),
    [
        ("///shop", "/run/postgresql,/var/run/postgresql,/tmp,/private/tmp,localhost", "5432,5432,5432,5432,5432"),
        ("//[::1]:6432,db/shop", "::1,db", "6432,5432"),
        ("PGPORT=1,2 //a,b:3/shop", "a,b", "1,3"),
        ("PGHOST=[::1]:6432 //", "::1", "6432"),
        ("///shop?host=::1,db&port=6432", "::1,db", "6432,6432"),
        ("//db/shop?port=6432", "db", "5432"),
    ],
)
def test_where_a_url_leads(spelled, spelling, hosts, ports):
    parameters, _ = read_url(spelled(spelling))
    assert (parameters["host"], parameters["port"]) == (hosts, ports)


FINAL = {
    "//app:hush@{at}/shop": "28P01",
    "//app:hush@{down},{at}/shop": "28P01",
    "//app@{at}/shop": "no password supplied",
    "//{app}@{at}/none": "3D000.*none",
    "//{app}@{at}/shop?chanel_binding=require": "42704.*chanel_binding",
    "//{app}@{at}/shop?work_mem=lots": "22023.*lots",
    "//{app}@{at}/shop?timezone=Atlantis": "Atlantis",
    "//{app}@{at}/shop?channel_binding=require&sslmode=disable": "channel binding required",
    "//baton@{at}/shop?channel_binding=require": "without channel binding",
    "PGCHANNELBINDING=require //baton@{at}/shop": "without channel binding",
    "//baton@{at}/shop?require_auth=scram-sha-256": "authentication method requirement",
    "//{app}@{at}/shop?gssencmode=require": "GSSAPI encryption required",
    "//{app}@{at}/shop?sslmode=verify-ca&sslrootcert={s.client_certificate}": "certificate verify failed",
    "//{app}@localhost:{s.port}/shop?sslrootcert=system": "certificate verify failed",
    "SSL_CERT_FILE={s.certificate} //{app}@{at}/shop?sslrootcert=system": "does not match host name",
    "//{app}@{at}/shop?sslrootcert=system&sslmode=require": "weak sslmode",
    "//{app}@{at}/shop?sslmode=always": "invalid sslmode",
    "//{app}@{at}/shop?keepalives_idle=soon": "keepalives_idle",
    "//{app}@{at}/shop?connect_timeout=soon": "connect_timeout",
    "//{app}@127.0.0.1:99999/shop": "invalid port",
    "//{app}@?service=none": 'service "none"',
    "//{app}@{at}/shop?channel_binding": "malformed",
    "//{app}@{at}/shop?application_name=%00&channel_binding=require": "malformed",
    "//app:a@hush@{at}/shop": "malformed",
    "//app:hush/a@{at}/shop": "malformed",
    "//{at}/hush@db?user=baton": "3D000",
    "//baton@{at}/shop?password=a&hush=b": "42704",
}


@pytest.mark.parametrize(("spelling", "reason"), FINAL.items(), ids=list(FINAL))
async def test_what_waiting_cannot_cure_is_final_and_named_without_the_password(spelled, spelling, reason):
    with pytest.raises(SettingsError, match=reason) as error:
        await opened(spelled(spelling))
    assert "hush" not in str(error.value)


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [
        ("//{app}@{down}/shop", "refused"),
        ("//{app}@/shop?host={home}/certificate", "No such file"),
        ("//crowded:hush@{at}/shop", "53300"),
        ("//{app}@{at}/shop?target_session_attrs=standby", "not in hot standby"),
    ],
)
async def test_a_server_that_is_away_or_full_may_come_back(spelled, spelling, reason):
    with pytest.raises(ConnectionError, match=reason):
        await opened(spelled(spelling))


async def test_a_server_without_tls_is_refused_where_the_url_needs_it(postgres):
    for query, reason in {"sslmode=require": "does not support SSL", "channel_binding=require": "binding"}.items():
        with pytest.raises(SettingsError, match=reason):
            await opened(f"{postgres.url}/postgres?{query}")


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's socket options")
def test_keepalives_reach_the_socket(spelled):
    url = spelled("//{app}@{at}/shop?keepalives_idle=31&keepalives_interval=7&keepalives_count=4&tcp_user_timeout=9000")
    options = (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT, socket.TCP_USER_TIMEOUT)
    with connect(url) as connection, socket.socket(fileno=os.dup(connection.fileno())) as own:
        assert [own.getsockopt(socket.IPPROTO_TCP, option) for option in options] == [31, 7, 4, 9000]


async def test_a_silent_host_is_left_after_connect_timeout_while_the_loop_runs(server):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        await opened(f"{server.url}/shop")
        hosts = f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{server.port}"
        started, turns = time.monotonic(), 0
        login = asyncio.create_task(opened(f"postgresql://baton@{hosts}/shop?connect_timeout=2"))
        while not login.done():
            turns += 1
            await asyncio.sleep(0.02)
        login.result()
    assert 2 <= time.monotonic() - started < 4.5  # The default is 5 s.
    assert turns > 30


async def test_the_tables_go_where_search_path_says_in_any_encoding(server):
    url = server.new_database("--encoding=SQL_ASCII", "--template=template0")
    name = url.rpartition("/")[2]
    server.sql("CREATE SCHEMA own", name)
    for _ in range(2):
        await opened(f"{url}?search_path=own")
    assert server.sql("SELECT schemaname FROM pg_tables WHERE tablename = 'responses'", name) == "own"


async def test_a_password_that_changes_under_a_replica_is_an_outage(server, caplog):
    server.sql("CREATE USER rotated PASSWORD 'hush' IN ROLE baton")
    async with AsyncExitStack() as stack:
        database = Database(server.new_database().replace("baton@", "rotated:hush@"))
        stack.push_async_callback(database.close)
        await database.open()
        server.sql("ALTER USER rotated PASSWORD 'new'")
        await database.close()
        with pytest.raises(StoreDown):
            await database.read(lambda connection: connection.scalar(text("SELECT 1")))
    assert "28P01" in caplog.text
    assert "hush" not in caplog.text


def test_sqlite_loads_no_driver_for_postgresql(sqlite):
    script = (
        "import asyncio, sys; from tests.support.stores import opened; asyncio.run(opened(sys.argv[1]));"
        "print(*{'psycopg', 'sqlite3'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, sqlite], text=True).split() == ["sqlite3"]
