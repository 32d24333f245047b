"""`shard_module` and `shard_parameter`."""

from contextlib import nullcontext
from typing import Any, TypeVar

from torch import Tensor, nn

from shardplug._collectives.group import Group
from shardplug._layout.layout import Layout
from shardplug._layout.specs import ShardingSpec
from shardplug._plan import Sharder, ShardingPlan
from shardplug._plugins.registry import op_table
from shardplug._runtime import group_of, plugin_facts
from shardplug._tensor.create import shard_tensor
from shardplug._tensor.sharded import from_layout, layout_of
from shardplug_modules import aliases, checks, edits, local, meta, paths, special
from shardplug_modules.broadcast import broadcast_
from shardplug_modules.edits import Editor
from shardplug_modules.outputs import watch_output

_Module = TypeVar("_Module", bound=nn.Module)


def shard_parameter(
    module: nn.Module,
    param_name: str,
    sharding_spec: ShardingSpec,
    src_rank: int | None = 0,
    process_group: Any = None,
) -> None:
    """Shard one parameter or buffer in place, with `src_rank`'s values. Nothing else is touched."""
    group, src_rank = _inherit(process_group, src_rank)
    with group.agreeing("shard_parameter") as facts:
        checks.check_call(module, src_rank, group)
        if not isinstance(param_name, str) or "*" in param_name:
            raise TypeError(f"param_name must be the name of one parameter, not {param_name!r}")
        every = paths.tensors_of(module)
        paths.find(module, param_name, every, wants_tensor=True)
        tensor = every[param_name]
        tensors = {param_name: tensor}
        facts.update(checks.tensor_facts(tensors), src_rank=src_rank)
        layouts = {param_name: checks.layout_for(param_name, tensor, sharding_spec, group)}
        aliases.refuse([tensor], every)
        facts.update(checks.Steps(layouts).facts())
    nowhere, _ = meta.survey(tensors, group, src_rank)
    editor = Editor(module, group, src_rank)
    with editor.editing():
        meta.initialise(editor.roots, _shard_tensors(editor, tensors, layouts, nowhere))


def shard_module(
    module: _Module, plan: ShardingPlan, src_rank: int | None = 0, process_group: Any = None
) -> _Module:
    """Shard `module` in place as `plan` says, and return it. Every rank makes the same call.

    All ranks take the parameters, buffers and generator state of `src_rank`, a rank within the
    group. With None they keep their own values. Tensors on the meta device get memory and are
    initialised. If anything fails, the module is put back as it was.
    """
    group, src_rank = _inherit(process_group, src_rank)
    with group.agreeing("shard_module") as facts:
        checks.check_call(module, src_rank, group)
        facts.update(plugin_facts(), src_rank=src_rank)
        facts.update(checks.module_facts(module))
        steps = checks.resolve(module, plan, src_rank, group)
        facts.update(steps.facts())
    tensors = paths.distinct(paths.tensors_of(module))
    nowhere, unsent = meta.survey(tensors, group, src_rank)
    editor = Editor(module, group, src_rank)
    # A call from a sharder leaves what concerns the whole module to the call around it.
    whole = editor.outer is None or editor.outer.group is not group
    apart = {*steps.layouts, *nowhere, *unsent, *local.private_paths(module)}
    sent = {path: x for path, x in tensors.items() if path not in apart}
    if sends := whole and src_rank is not None:
        special.check(sent, group)
    device = meta.device_for(steps.layouts.values(), tensors.values())
    targets = [*steps.layouts, *steps.sharders]
    generator = local.common_generator(module, targets, group, src_rank or 0, device)
    with editor.editing(), generator if whole else nullcontext():
        blanks = _shard_tensors(editor, tensors, steps.layouts, nowhere)
        if sends:  # before the sharders, so that they see the same values on every rank
            special.broadcast(editor, list(sent.values()))
        for path, sharder in steps.sharders.items():
            _run_sharder(editor, path, sharder)
        if whole:
            blanks += _materialise(editor)
        meta.initialise(editor.roots, blanks)
        for path, spec in steps.outputs.items():
            watch_output(module.get_submodule(path), spec=spec, group=group)
        for path in steps.local_outputs:
            watch_output(module.get_submodule(path), local=True)
        if editor.outer is None:
            watch_output(module)
            if group.spot_checks:
                made = (module.get_submodule(p).named_parameters(p) for p in steps.sharders)
                group.spot_checks.watch(module, [path for each in made for path, _ in each])
            for hook in op_table().hooks("shardplug_module_sharded").values():
                hook(module)
    return module


def _inherit(process_group: Any, src_rank: int | None) -> tuple[Group, int | None]:
    """Inside a sharder, the defaults stand for the outer call's arguments."""
    outer = edits.current.get()
    group = outer.group if outer and process_group is None else group_of(process_group)
    return group, outer.src_rank if outer and outer.group is group and src_rank == 0 else src_rank


def _shard_tensors(
    editor: Editor, tensors: dict[str, Tensor], layouts: dict[str, Layout], nowhere: set[str]
) -> list[Tensor]:
    """Give the tensors their layouts. Returns those that were made blank, for want of values."""
    blanks = []
    for path, layout in layouts.items():
        old = tensors[path]
        before = layout_of(old)
        if before and before.bare is layout.bare and path not in nowhere:
            editor.sharded[id(old)] = old
            continue
        if before and id(old) in editor.sharded and len(places := editor.places(old)) > 1:
            first, *_, last = places.values()
            raise checks.conflict(last, layout, first, before)
        if path in nowhere:
            device = meta.device_for([layout, *layouts.values()], tensors.values())
            data = from_layout(meta.blank(layout.local_shape, old.dtype, device), layout)
        else:
            data = shard_tensor(old.detach(), layout.sharding_spec, editor.src_rank, editor.group)
        new = editor.replace(old, data)
        editor.sharded[id(new)] = new
        if path in nowhere:
            blanks.append(new)
    return blanks


def _run_sharder(editor: Editor, path: str, sharder: Sharder) -> None:
    """Let the sharder shard one submodule, and keep that module's ties to the rest."""
    old = editor.root.get_submodule(path)
    before = paths.tensors_of(old)
    ties = _ties(editor, old)
    own = set(map(id, before.values()))
    rest = {name: x for name, x in paths.tensors_of(editor.root).items() if id(x) not in own}
    aliased = aliases.between(before, rest)
    what = f"{type(sharder).__name__}.shard on {path!r}"
    if sharder.rank_local:
        _refuse_ties(editor, path, old)
    editor.protect(old)
    # With no group of its own, it would take the world for the group of this call.
    if borrows := sharder.process_group is None:
        vars(sharder)["process_group"] = editor.group.process_group
    try:
        new = sharder.shard(old)
    except Exception as error:
        error.add_note(f"This was {what}.")
        raise
    finally:
        if borrows:
            vars(sharder)["process_group"] = None
    with editor.group.agreeing(what) as facts:
        if not isinstance(new, nn.Module):
            raise TypeError(f"{what} must return a module, but it returned {new!r}")
        facts["the class of the result"] = type(new).__name__
        after = paths.tensors_of(new)
        if aliased and (parted := aliased.keys() - aliases.between(after, rest).keys()):
            raise aliases.error(paths.join(path, aliased[min(parted)]), min(parted))
    editor.rebind(old, new)
    for name, other in ties.items():
        tied = before[name]
        if any(x is tied for x in after.values()) or not editor.places(tied):
            continue
        if name not in after or after[name].shape != tied.shape:
            raise RuntimeError(
                f"{what} dropped {name!r}, which is tied to {other!r}. The module that it returns "
                "must keep that tensor, or have one of the same name and shape"
            )
        editor.rebind(tied, after[name])


def _ties(editor: Editor, module: nn.Module) -> dict[str, str]:
    """The module's tensors that a module outside it has too, each with its path there."""
    inside = set(module.modules())
    outside = {
        id(x): path
        for root in editor.roots
        for prefix, owner in paths.modules_of(root).items()
        if owner not in inside
        for path, x in paths.own_tensors(owner, prefix)
    }
    tensors = paths.tensors_of(module)
    return {name: outside[id(x)] for name, x in tensors.items() if id(x) in outside}


def _refuse_ties(editor: Editor, path: str, module: nn.Module) -> None:
    """Refuse a rank-local module whose tensors or children are also used outside it.

    Whatever uses them there takes its plain tensors to be the same on every rank.
    """
    names = {id(x): name for name, x in paths.tensors_of(module).items()}
    homes = [home for home, each in paths.modules_of(editor.root).items() if each is module]
    for other, x in paths.tensors_of(editor.root).items():
        if id(x) in names and not any(paths.is_inside(other, home) for home in homes):
            raise ValueError(
                f"cannot shard {path!r}: it gives each rank a batch of its own, but its "
                f"{names[id(x)]!r} is tied to {other!r}. Give each a tensor of its own"
            )


def _materialise(editor: Editor) -> list[Tensor]:
    """Give memory to what is still on the meta device. Returns what no rank has values for."""
    tensors = paths.distinct(paths.tensors_of(editor.root))
    nowhere, unsent = meta.survey(tensors, editor.group, editor.src_rank)
    device = meta.device_for(filter(None, map(layout_of, tensors.values())), tensors.values())
    for path, x in tensors.items():
        if x.is_meta:
            layout = layout_of(x)
            data = meta.blank(layout.local_shape if layout else x.shape, x.dtype, device)
            tensors[path] = editor.replace(x, from_layout(data, layout) if layout else data)
    if editor.src_rank is not None:
        sent = [y for path, x in tensors.items() if path in unsent for y in special.memory(x)]
        broadcast_(sent, editor.group, editor.src_rank)
    return [x for path, x in tensors.items() if path in nowhere]
