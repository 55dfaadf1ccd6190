"""The command line. Each command is a module with `add_arguments(parser)` and `run(args)`.

A command imports onnx, numpy and networkx inside `run`, so that ``--help`` stays quick.
"""
