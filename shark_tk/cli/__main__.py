"""`python -m shark_tk.cli`, for where the script is not on PATH."""

import sys

from shark_tk.cli import main

sys.exit(main())
