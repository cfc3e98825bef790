"""usage: python -m arctune.importers.pretrained SOURCE OUT

Only a failure prints to standard output. The exit status tells its kind.
"""

import errno
import sys
from contextlib import redirect_stdout
from pathlib import Path

from arctune.data.pretrained import BROKEN_SETUP, NO_ROOM, REFUSED
from arctune.errors import ArctuneError, SetupError
from arctune.importers.pretrained.network import summary


def main(source: str, out: str) -> int:
    try:
        with redirect_stdout(sys.stderr):
            from arctune.importers.pretrained.conversion import convert

            convert(Path(source), Path(out))
    except Exception as error:  # the libraries' errors share no base class
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            print(error.strerror)
            return NO_ROOM
        print(error if isinstance(error, ArctuneError) else summary(error))
        return BROKEN_SETUP if isinstance(error, SetupError | ImportError) else REFUSED
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
