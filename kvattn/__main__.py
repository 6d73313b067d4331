"""`python -m kvattn`."""

import sys

from kvattn.cli.self_check import main

if __name__ == "__main__":
    if sys.argv[1:2] == ["quality"]:
        from kvattn.cli.quality import command

        command.main(sys.argv[2:])
    else:
        main()
