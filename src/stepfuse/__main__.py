"""`python -m stepfuse`: compare stepfuse with torch on this machine, or check its results on a device."""

import argparse
import sys

from stepfuse import check
from stepfuse.bench import command
from stepfuse.bench.races import SUITES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m stepfuse", description=__doc__)
    parser.add_argument("command", choices=["bench", "check"], help="each has a --help of its own")
    name, arguments = parser.parse_args(sys.argv[1:2]).command, sys.argv[2:]
    own = argparse.ArgumentParser(prog=f"{parser.prog} {name}")
    if name == "check":
        sys.exit(check.main(own, arguments))
    command.main(own, SUITES, arguments)
