"""python train.py --cfg-path projects/... [--options KEY=VALUE ...], alone or under torch.distributed.run."""

import sys

from lavis_cl.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(main())
