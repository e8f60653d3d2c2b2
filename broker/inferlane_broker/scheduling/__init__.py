"""From admission to answer: which task goes to which worker, and how it is retried if that worker dies."""
