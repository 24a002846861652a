"""Which Tilewright this is: the release, which packaging and tuning records both read."""

import time

__version__ = "0.2.0"

# In an editable install, a source file that has changed since then is not the one that runs.
IMPORTED_AT = time.time()
