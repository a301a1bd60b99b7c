"""`python -m stepfuse bench`: compare stepfuse with torch on this machine."""

import argparse

from stepfuse.bench.command import main
from stepfuse.bench.races import SUITES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m stepfuse", description=__doc__)
    parser.add_argument("command", choices=["bench"])
    main(parser, SUITES)
