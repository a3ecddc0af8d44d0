"""Every touch of Lightning's internals: the loader hook, data sources, ranks and checkpoint counters."""
