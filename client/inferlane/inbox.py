"""Outcomes that have arrived, until the caller reads them."""

from collections import deque

from inferlane.result import Block, Result
from inferlane_schemas.messages import Failure


class Inbox:
    def __init__(self) -> None:
        self.unread = 0
        self.bytes = 0
        # Nothing more will come; `failure` says why, unless the stream simply ended.
        self.ended = False
        self.failure: Failure | None = None
        self._blocks: deque[Block] = deque()
        self._index = 0

    def put(self, block: Block) -> None:
        self._blocks.append(block)
        self.unread += block.outcome.count
        self.bytes += block.size

    def ready(self) -> bool:
        return self.unread > 0 or self.ended

    def fewer_than(self, unread: int) -> bool:
        return self.unread < unread

    def pop(self) -> Result:
        block = self._blocks[0]
        outcome = block.outcome
        result = Result(block, outcome.seq + self._index)
        self.unread -= 1
        self._index += 1
        if self._index == outcome.count:
            self._blocks.popleft()
            self._index = 0
            self.bytes -= block.size
        return result

    def pop_block(self) -> Block:
        """A whole run at once. Not to be mixed with `pop`."""
        block = self._blocks.popleft()
        self.unread -= block.outcome.count
        self.bytes -= block.size
        return block
