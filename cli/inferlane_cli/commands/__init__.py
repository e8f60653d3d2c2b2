"""One module or folder for each command, named after it. `_shared/` holds what several commands use.

To add a command, write `NAME.py` here (or `NAME/command.py`, if it needs several files) with a function
`NAME`, and register that function in `main.py`. Its parameters are the flags, and its docstring is
the help text. Shared flags are in `options.py`. Raise `SetupError` for a mistake that the user can mend.

Every command's flags are imported at each start. So import the client, numpy, onnxruntime, zmq and rich
inside the function, and never at the top of the module that holds the flags.
"""
