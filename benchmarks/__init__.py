"""Quality, time and memory beside peers and yardsticks. Run `python -m benchmarks --help`.

A benchmark is a module here with a function `run` that returns rows, as dicts. It is given `data` and
`quick` if it takes them, and in quick mode the keyword arguments in the module's `QUICK`.
"""
