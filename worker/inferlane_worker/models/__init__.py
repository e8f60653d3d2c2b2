"""What a loaded model is: its ports, its files, and the requests that it accepts. `loading` makes one."""
