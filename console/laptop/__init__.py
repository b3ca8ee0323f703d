"""`toolcrib hook` and `toolcrib connect`, which run on a developer's machine and use only the standard library.

A hook runs twice for every tool call, so the modules that it loads do without `pathlib`, `typing`, `argparse` and
`http.client`. Together those take longer to import than the gateway takes to answer.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Json = dict[str, Any]
else:
    Json = dict


class Failure(Exception):
    """An error whose text is for the person, or the model, who ran the command."""
