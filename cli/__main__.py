import sys

from hloflow.cli.main import main

sys.exit(main())
