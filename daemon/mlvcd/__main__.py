import sys

from mlvcd.cli import main

sys.exit(main())
