"""`python -m tokguard`."""

from tokguard.cli import main

if __name__ == "__main__":
    main()
