"""Each module is one table of cases and peers, with a file of the same name in `bench/results`."""

import importlib
import pkgutil

SUITES = {m.name: importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)}
