"""Call `module:function` with the arguments in a JSON file, and put its result in their place."""

import gc
import json
import os
import sys
from pathlib import Path
from pkgutil import resolve_name

if __name__ == "__main__":
    gc.disable()  # Importing torch makes a great many objects, and no garbage.
    function = resolve_name(sys.argv[1])
    exchange = Path(sys.argv[2])
    exchange.write_text(json.dumps(function(*json.loads(exchange.read_bytes()))))
    os._exit(0)  # Taking torch apart would keep the caller waiting for a second.
