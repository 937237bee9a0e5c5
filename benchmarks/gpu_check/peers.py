"""Times schuss's steps against those of the other libraries that are installed."""

import sys

import torch

from benchmarks.gpu_check.cases import PEER_OPTIONS, is_installed, list_peer_tables
from benchmarks.gpu_check.failures import FailureCollector
from benchmarks.gpu_check.speed import print_tables


def main(device: torch.device) -> None:
    missing_peers = [name for name in PEER_OPTIONS if not is_installed(name)]
    print('The columns are those of the part "speed". A peer that fails does not fail the check.')
    print(f"Not installed: {', '.join(missing_peers) or 'none'}.")
    print_tables(list_peer_tables(device), device, FailureCollector())


if __name__ == "__main__":
    main(torch.device(sys.argv[1]))
