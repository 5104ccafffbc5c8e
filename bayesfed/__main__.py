"""`python -m bayesfed`."""

from bayesfed.cli import main

if __name__ == "__main__":
    main()
