"""The engine of `shardplug check`.

A *sample* is one call of an op on plain tensors (`samples`), and a *variant* is a sample made from
another, as by changing its dtype (`variants`). A *case* is one way to shard a sample's tensors
(`cases`). `ops` chooses what to try, `runner` sends it to the ranks, and `trial` runs it there.
After a failure, `shrinking` looks for a smaller one, which `snippet` writes out as a test.

`sharders` puts a sharder through a `module_trial` for each of the `module_samples`, and
`transports` tries a transport's collectives. Both run on the sets of ranks that `teams` lists.
"""
