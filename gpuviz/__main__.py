"""`python -m gpuviz`, which torchrun needs in order to start `gpuviz run` on each rank."""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]  # That is the working folder, where a job's own `random.py` would hide the standard library's.
    from .cli import main

    main()
