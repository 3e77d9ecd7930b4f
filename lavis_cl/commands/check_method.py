"""`lavis-cl check-method`."""

from argparse import Namespace

from lavis_cl.commands import say
from lavis_cl.contract.suite import check_method


def run(args: Namespace) -> None:
    check_method(args.name, args.options, say)
