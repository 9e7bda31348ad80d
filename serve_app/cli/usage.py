"""`baton usage` prints a running server's usage."""

import argparse
import sys

from serve_app.cli.client import ask, printable


def usage(options: argparse.Namespace) -> None:
    query = {name: getattr(options, name) for name in ("start", "end", "key", "model", "by")}
    if options.csv:
        sys.stdout.buffer.write(ask(options, "/v1/usage", format="csv", **query).content)
        return
    if not (rows := ask(options, "/v1/usage", **query).json()["data"]):
        print("There is no usage in this time.")
        return
    counts = [name for name, value in rows[0].items() if isinstance(value, int)]
    if len(rows) > 1:
        rows.append({name: sum(row[name] for row in rows) if name in counts else "" for name in rows[0]})
        rows[-1][next(iter(rows[0]))] = "total"
    columns = []
    for name in rows[0]:
        cells = [
            name.removesuffix("_tokens"),
            *(f"{r[name]:,}" if name in counts else printable(r[name]) for r in rows),
        ]
        width = max(map(len, cells))
        columns.append([cell.rjust(width) if name in counts else cell.ljust(width) for cell in cells])
    for cells in map(list, zip(*columns, strict=True)):
        print("  ".join(cells))
