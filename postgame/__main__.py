"""``python -m postgame``."""

from postgame.cli import main

if __name__ == "__main__":
    main(prog_name="postgame")
