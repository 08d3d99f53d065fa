"""The command of a ditask's workers. Records name this module, so it stays here."""

from .ditask._worker import main

if __name__ == "__main__":
    main()
