"""The harness of `bench` and `profile`: one way to time, to count, and to print and store a result."""
