"""When the package was loaded. A source file that changes later is not the one that runs."""

import time

IMPORTED_AT = time.time()
