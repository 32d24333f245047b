"""The one way in which a function or method of torch is wrapped."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], everywhere: bool = False) -> Any:
    """Replace `owner.name` by a function that calls `wrapper(original, *args, **kwargs)`.

    With `everywhere`, it is also replaced in the modules that have imported it by name.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    if inspect.ismodule(owner):
        # The compiler traces only plain tensors, so it goes straight to torch's function.
        vars(wrapped)["_torchdynamo_inline"] = original
    setattr(owner, name, wrapped)
    for module in filter(inspect.ismodule, list(sys.modules.values())) if everywhere else ():
        # A lazy module would load itself if it were asked in the usual way.
        if object.__getattribute__(module, "__dict__").get(name) is original:
            setattr(module, name, wrapped)
    return wrapped
