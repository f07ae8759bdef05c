"""The `dspk` command."""

import sys

from . import _dspk


def main() -> None:
    _dspk.run_command(["dspk", *sys.argv[1:]])


if __name__ == "__main__":
    main()
