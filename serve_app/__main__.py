"""`python -m serve_app` is the `baton` command."""

import sys

from serve_app.cli import main

if __name__ == "__main__":
    sys.exit(main())
