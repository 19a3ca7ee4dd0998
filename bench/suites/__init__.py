"""Each module is one table of cases and peers, with a file of the same name in `bench/results`."""

import importlib
import os
import pkgutil

# BENCH_SUITES names the only ones to import, so that the peers of the others need not be installed.
NAMES = os.environ.get("BENCH_SUITES", "").split() or [module.name for module in pkgutil.iter_modules(__path__)]
SUITES = {name: importlib.import_module(f"{__name__}.{name}") for name in NAMES}
