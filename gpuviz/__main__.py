"""`python -m gpuviz`, which torchrun needs in order to start `gpuviz run` on each rank."""

from .cli import main

if __name__ == "__main__":
    main()
