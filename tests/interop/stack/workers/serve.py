"""The far end of `stack.worker`: answer calls until the pipe closes."""

import importlib
import sys
from multiprocessing.connection import Connection

module = importlib.import_module(f"tests.interop.stack.workers.{sys.argv[1]}")
pipe = Connection(int(sys.argv[2]))
while True:
    function, arguments = pipe.recv()
    try:
        pipe.send((None, getattr(module, function)(*arguments)))
    except Exception as error:
        pipe.send((f"{type(error).__name__}: {error}", None))
