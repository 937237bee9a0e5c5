"""`python -m schuss` checks and times the backends of this machine."""

import argparse
import sys

from schuss.diagnostics import self_check

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m schuss", description=self_check.__doc__)
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    sys.exit(0 if self_check.run_self_check(timing=not parser.parse_args().no_timing) else 1)
