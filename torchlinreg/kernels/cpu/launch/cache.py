"""The package's one cache: how a kernel was laid out, for the next call whose tensors differ only in their numbers.

Laying a kernel out takes several times as long as a small fit. It depends on the call's form alone: its settings,
and each tensor's dtype, shape and strides.
"""

from collections.abc import Callable, Hashable
from typing import Any

# A launch takes about a kilobyte, and holds no data.
MAX_LAUNCHES = 1024

launches: dict[Hashable, Any] = {}


def remember(form: Hashable, prepare: Callable[[], Any]) -> Any:
    """What `prepare` returned when this form was first seen."""
    launch = launches.get(form, prepare)
    if launch is prepare:
        launch = launches[form] = prepare()
        if len(launches) > MAX_LAUNCHES:
            launches.clear()
    return launch
