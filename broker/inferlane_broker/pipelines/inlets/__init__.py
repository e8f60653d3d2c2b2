"""Windows and joins, which gather several requests into one before a model or pipeline runs it."""
