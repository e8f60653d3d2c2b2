"""`inferlane check`: loads models, functions and pipelines without serving them."""
