"""`python -m klts`."""

import sys

from klts.cli import main

sys.exit(main())
