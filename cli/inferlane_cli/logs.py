"""Where the processes' logs go, and what they look like."""

import logging


def set_up_logs(source: str, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        logging.Formatter(
            "%(asctime)s %(levelname)-7s %(source)s: %(message)s", "%H:%M:%S", defaults={"source": source}
        )
    )
    logger = logging.getLogger("inferlane")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
