"""The `ortserve` command starts here, so that Ctrl-C is handled before anything slow is imported."""

import os
import signal


def main() -> None:
    # Until a command has something to clean up and takes over. A KeyboardInterrupt in an import ends in a traceback.
    signal.signal(signal.SIGINT, lambda number, frame: os._exit(128 + number))
    from ortserve import cli

    cli.main()


if __name__ == "__main__":
    main()
