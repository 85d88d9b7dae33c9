"""`doctor`'s worker, with a fault planted in each of the invariants."""

import os
import signal
import sys
import time
from multiprocessing.connection import Connection

from jaxattn.tools.chips import checks

if __name__ == "__main__":
    checks.INVARIANTS = {
        "planted crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "planted hang": lambda: time.sleep(1000),
        "planted error": lambda: 1 / 0,
        "planted nothing": lambda: ([1], [1]),
    }
    checks.serve(Connection(int(sys.argv[1])), checks.Checks())
