"""The broker's side of the dialogue with workers: who is alive, and what each may serve."""
