"""The command of an Executor's workers. Records name this module, so it stays here."""

from .executor._worker import main

if __name__ == "__main__":
    main()
