import sys

from qcompile_command import main

sys.exit(main())
