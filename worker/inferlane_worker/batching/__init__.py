"""From jobs to batches, and from finished batches to answers. `batcher.py` chooses each batch's size."""
