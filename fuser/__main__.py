import sys

from fuser.cli.main import main

sys.exit(main(sys.argv[1:]))
