"""Asks real runtimes and compilers about a model, each in a worker process.

`catalog` lists them, `runtime` talks to one, and `command` stands in for one. `worker` and
`drivers` may run in another environment, so they import nothing else of layoutopt.
"""
