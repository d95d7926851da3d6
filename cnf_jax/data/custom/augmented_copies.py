"""Groups the augmented copies of an image in a Roboflow export, so that they are not divided between splits."""

import re

from cnf_jax.data.custom.manifest import Entry

_ROBOFLOW_COPY = re.compile(r"([^/]+)\.rf\.[0-9a-f]{32}\.\w+$")


def group_augmented_copies(entry: Entry) -> Entry:
    """Returns `entry` with the group `NAME` if its file is named `NAME.rf.HASH.jpg`."""
    match = _ROBOFLOW_COPY.search(entry.name)
    return entry._replace(group=match[1]) if match else entry
