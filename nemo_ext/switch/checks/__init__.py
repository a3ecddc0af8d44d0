"""For each module of ours: what to watch, what it cannot serve, and a comparison with the installed stock.

A `Guard` calls four functions of each: `watch`, `unsupported_reason`, `compare` and `kernel_failure`. `compare` raises
AssertionError on a difference, checks the backward pass only if gradients are enabled, and changes nothing.
"""
