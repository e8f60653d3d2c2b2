import logging

import pytest


@pytest.fixture
def warnings():
    """The messages that reading logs. Another test may have stopped them from reaching the root logger."""
    messages, handler, logger = [], logging.Handler(), logging.getLogger("inferlane.files")
    handler.emit = lambda record: messages.append(record.getMessage())
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
