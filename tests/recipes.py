"""The configurations of docs/deploying.md, as they stand there."""

import json
import re
from pathlib import Path

_PAGE = (Path(__file__).parents[1] / "docs/deploying.md").read_text()


def recipe(heading, **replaced):
    """The first one under the heading, with other values for paths, addresses and sizes."""
    text = re.search(rf"^#+ {heading}\n.*?```json\n(.*?)```", _PAGE, re.S | re.M)[1]
    assert all(f'"{name}"' in text for name in replaced)
    return json.loads(text, object_hook=lambda own: {k: replaced.get(k, v) for k, v in own.items()})
