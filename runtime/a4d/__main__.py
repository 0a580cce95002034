import sys

from a4d.cli import main

sys.exit(main())
