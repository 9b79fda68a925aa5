"""``python -m tvmops``."""

from tvmops.cli import main

if __name__ == "__main__":
    main(prog_name="tvmops")
