"""The benchmark harness, shared by `python -m stepfuse bench` and the project's own measurements."""
