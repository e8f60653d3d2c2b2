"""The client's decisions, written once for threads and for asyncio, with no socket and no sleeping."""
