"""The bundled sharders, for torch's own modules."""

from shardplug import Sharder, hookimpl
from shardplug_sharders.layers import Attention, Table, TransformerLayer
from shardplug_sharders.linears import LinearPairs, LoneLinear


@hookimpl
def shardplug_sharders() -> list[type[Sharder]]:
    return [Attention, LinearPairs, LoneLinear, Table, TransformerLayer]
