"""`python -m kvattn`."""

from kvattn.cli.self_check import main

if __name__ == "__main__":
    main()
