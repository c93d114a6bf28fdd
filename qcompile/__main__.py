import sys

from qcompile.cli.main import main

sys.exit(main())
