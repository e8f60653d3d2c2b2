"""Pictures and videos with boxes on them, for `send --draw`. These modules need the vision extra."""
