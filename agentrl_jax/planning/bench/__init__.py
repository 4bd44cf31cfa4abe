"""Fixed workloads, and what `agentrl bench` makes of their times."""
