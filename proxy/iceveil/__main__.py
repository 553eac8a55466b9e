"""`python -m iceveil`."""

from iceveil.cli.main import main

if __name__ == "__main__":
    main()
