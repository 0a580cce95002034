"""`a4d bench`: latency, throughput, cold start and memory, beside stock runtimes."""
