"""`python -m garrison_dsl` is the `garrison` command."""

import sys

from garrison_dsl.cli import main

sys.exit(main())
