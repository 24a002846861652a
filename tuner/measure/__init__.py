"""Compiling, checking and timing candidates, in processes that may crash or be killed.

The search talks to a runner: `pool.LocalRunner` on this machine, or `cluster.ClusterRunner`, which
has a `LocalRunner` in each `remote` worker.

    pool        hands out the work, and replaces workers that crash or hang
    process     one worker process, from the outside
    payload     what is sent to a worker
    worker      what runs in it: compiling, checking and timing
    turns       timing against the default schedule, in spite of drift and of neighbours
    caches      timing a layer with the caches as its network leaves them
    limit       how near a kernel is to the machine's peak
    inputs      the values that candidates run on, and `buffers` for their arrays
    verify      whether a candidate's outputs are right
"""
