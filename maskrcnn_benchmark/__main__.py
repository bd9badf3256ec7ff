"""`python -m maskrcnn_benchmark`, the same as the `maskrcnn` command."""

from maskrcnn_benchmark.cli import main

if __name__ == "__main__":
    main()
