"""Call `module:function` with the arguments in a JSON file, and put its result in their place."""

import json
import sys
from pathlib import Path
from pkgutil import resolve_name

if __name__ == "__main__":
    function = resolve_name(sys.argv[1])
    exchange = Path(sys.argv[2])
    exchange.write_text(json.dumps(function(*json.loads(exchange.read_bytes()))))
