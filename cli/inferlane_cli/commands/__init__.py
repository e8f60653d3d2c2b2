"""One module or folder for each command. `main.py` registers them."""
