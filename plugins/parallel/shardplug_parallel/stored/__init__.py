"""Gathers the parameters of a fully sharded model a layer at a time, and scatters their gradients.

| Module | Job |
|---|---|
| `calls` | The hooks around a layer's forward, and what `module.weight` gives between them |
| `schedule` | Which layer to gather ahead, and which to drop |
| `saving` | Keeps gathered parameters out of what autograd saves |
| `gradients` | The autograd nodes between the stored and the gathered parameters |
| `parcels` | The collectives |
"""
