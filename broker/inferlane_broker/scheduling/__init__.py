"""From admission to answer: which task goes to which worker, and what happens if that worker is lost."""
