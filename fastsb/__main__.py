import sys

from fastsb.cli import main

sys.exit(main())
