"""`python -m deltaloom`."""

from deltaloom.cli.main import main

if __name__ == "__main__":
    main()
