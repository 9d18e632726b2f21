"""`python -m hvdnb`"""

import sys

from hvdnb.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
