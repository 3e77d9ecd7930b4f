"""`python -m lavis_cl`, the form of the command that `torch.distributed.run -m` can launch."""

import sys

from lavis_cl.cli import main

if __name__ == "__main__":
    sys.exit(main())
