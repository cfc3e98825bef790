"""`python -m arctune` is the `arctune` command."""

from arctune.cli import main

raise SystemExit(main())
