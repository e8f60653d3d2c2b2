"""`--output results.jsonl` and `results.parquet`: one table, written so that a stopped job can go on."""
