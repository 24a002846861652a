"""The workloads: each a function of its sizes that states one job for every contender."""
