"""The command line: parses arguments, calls one job, and chooses the exit code."""

import gc
import signal
import sys
import traceback

from onnxcheck.cli.startup import tune
from onnxcheck.errors import InputError, UserCodeError

BAD_INPUT, BUG, INTERRUPTED = 2, 4, 130


def main() -> None:
    tune()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run()
    except InputError as error:
        from onnxcheck.report.words import printable

        if isinstance(error, UserCodeError):
            lines = "".join(traceback.format_exception(error.__cause__)).splitlines()
            print("\n".join(map(printable, lines)), file=sys.stderr)
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except Exception:
        traceback.print_exc()
        print("This is a bug in onnxcheck, and says nothing about the model.", file=sys.stderr)
        sys.exit(BUG)
    finally:
        gc.freeze()  # or the interpreter's exit walks every object of the graph


def _run() -> None:
    import click

    from onnxcheck.cli.commands import app

    try:
        app.main(prog_name="onnxcheck", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.Abort:
        raise KeyboardInterrupt from None
