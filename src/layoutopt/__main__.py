import sys

from layoutopt.cli.main import main

sys.exit(main())
