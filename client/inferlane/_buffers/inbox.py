"""Outcomes that have arrived, until the caller reads them."""

from collections import deque

from inferlane.result import Block, Result
from inferlane_schemas.wire.messages import Failure

# About what the Python objects around one run's outcome take.
_BLOCK_BYTES = 512


class Inbox:
    def __init__(self) -> None:
        self.read = self.unread = 0
        self.bytes = 0
        # Nothing more will come; `failure` says why, unless the stream simply ended.
        self.ended = False
        self.failure: Failure | None = None
        self._blocks: deque[Block] = deque()
        self._index = 0

    def put(self, block: Block) -> None:
        self._blocks.append(block)
        self.unread += block.outcome.count
        self.bytes += block.size + _BLOCK_BYTES

    def ready(self) -> bool:
        return self.unread > 0 or self.ended

    def read_since(self, read: int) -> bool:
        return self.read > read

    def pop(self) -> Result:
        block = self._blocks[0]
        outcome = block.outcome
        result = Result(block, outcome.seq + self._index)
        self.unread -= 1
        self.read += 1
        self._index += 1
        if self._index == outcome.count:
            self._blocks.popleft()
            self._index = 0
            self.bytes -= block.size + _BLOCK_BYTES
        return result

    def pop_block(self) -> Block:
        """A whole run at once. Not to be mixed with `pop`."""
        block = self._blocks.popleft()
        self.unread -= block.outcome.count
        self.read += block.outcome.count
        self.bytes -= block.size + _BLOCK_BYTES
        return block
