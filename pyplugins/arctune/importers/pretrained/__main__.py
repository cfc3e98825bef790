"""usage: python -m arctune.importers.pretrained SOURCE OUT

A failure leaves OUT/failure.json: the message, and whether the installation is at fault.
"""

import json
import sys
from pathlib import Path

from arctune.data.pretrained import FAILURE_FILE
from arctune.errors import ArctuneError, SetupError
from arctune.importers.pretrained.network import summary


def main(source: str, out: str) -> int:
    try:
        from arctune.importers.pretrained.conversion import convert

        convert(Path(source), Path(out))
    except Exception as error:  # the libraries' errors share no base class
        message = str(error) if isinstance(error, ArctuneError) else summary(error)
        setup = isinstance(error, SetupError | ImportError)
        Path(out, FAILURE_FILE).write_text(json.dumps({"message": message, "setup": setup}))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
