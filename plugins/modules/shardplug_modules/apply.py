"""Carries out a plan: `shard_module` and `shard_parameter`."""

from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import shardplug
from shardplug import Group, Layout, Sharder, ShardingPlan, ShardingSpec, layout_of, shard_tensor
from shardplug_modules import aliases, axes, checks, devices, edits, local, meta, paths, special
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
        tensors = paths.tensors_of(module)
        paths.find_tensors(module, param_name, tensors)  # raises if there is no such tensor
        tensor = tensors[param_name]
        target = {param_name: tensor}
        facts.update(checks.tensor_facts(target, group), src_rank=src_rank)
        layouts = {param_name: checks.layout_for(param_name, tensor, sharding_spec, group)}
        aliases.refuse(aliases.between(target, tensors))
        facts.update(checks.ResolvedPlan(layouts).facts())
    checks.agree_across_axes("shard_parameter", target, layouts, group)
    all_meta, some_meta = meta.find(target, group, src_rank)
    device = devices.chosen(layouts.values(), devices.in_use(target, some_meta))
    editor = Editor(module, group, src_rank)
    with editor.editing():
        meta.initialise(editor.roots, _shard_tensors(editor, target, layouts, all_meta, device))


def shard_module(
    module: _Module, plan: ShardingPlan, src_rank: int | None = 0, process_group: Any = None
) -> _Module:
    """Shard `module` in place as `plan` says, and return it. Every rank makes the same call.

    All ranks take the parameters, buffers and generator state of `src_rank`, a rank within the
    group. With None they keep their own values. Tensors on the meta device get memory and are
    initialised. A tensor keeps its cuts over other groups, which must make a mesh with this one.
    If anything fails, the module is put back as it was.
    """
    group, src_rank = _inherit(process_group, src_rank)
    with group.agreeing("shard_module") as facts:
        checks.check_call(module, src_rank, group)
        plugins = shardplug.op_table().fingerprint.items()
        facts.update({f"the plugin {name!r}": each for name, each in plugins}, src_rank=src_rank)
        facts.update(checks.module_facts(module, group))
        resolved = checks.resolve(module, plan, src_rank, group)
        facts.update(resolved.facts())
    tensors = paths.distinct_tensors(module)
    checks.agree_across_axes("shard_module", tensors, resolved.layouts, group)
    all_meta, some_meta = meta.find(tensors, group, src_rank)
    editor = Editor(module, group, src_rank)
    # If a sharder made this call, the outer call broadcasts and allocates for the whole module.
    outermost = editor.outer is None or editor.outer.group is not group
    uneven = {*some_meta, *local.per_rank_paths(module)}
    skipped = {*resolved.layouts, *all_meta, *uneven}
    replicated = {path: x for path, x in tensors.items() if path not in skipped}
    if broadcasts := outermost and src_rank is not None:
        special.check(replicated, group)
    devices.agree("shard_module", {p: x for p, x in tensors.items() if p not in uneven}, group)
    used = devices.in_use(tensors, some_meta)
    device = devices.chosen(resolved.layouts.values(), used)
    targets = [*resolved.layouts, *resolved.sharders]
    drawing = devices.accelerator_in([device, *used]) or device
    shared_rng = local.shared_rng_state(module, targets, group, src_rank or 0, drawing)
    with editor.editing(), shared_rng if outermost else nullcontext():
        blanks = _shard_tensors(editor, tensors, resolved.layouts, all_meta, device)
        if broadcasts:  # before the sharders, so that they see the same values on every rank
            special.broadcast(editor, list(replicated.values()))
        for path, sharder in resolved.sharders.items():
            _run_sharder(editor, path, sharder)
        if outermost and not meta.kept.get():
            blanks += _materialise(editor)
        meta.initialise(editor.roots, blanks)
        if outermost and not devices.accelerator_in(used):  # otherwise it was placed by hand
            devices.follow_placements(editor)
        for path, spec in resolved.outputs.items():
            watch_output(module.get_submodule(path), spec=spec, group=group)
        for path in resolved.local_outputs:
            watch_output(module.get_submodule(path), local=True)
        if editor.outer is None:
            watch_output(module)
            if group.spot_checks:  # a sharder may mean its own parameters to differ by rank
                made = (module.get_submodule(p).named_parameters(p) for p in resolved.sharders)
                group.spot_checks.watch(module, exempt=[path for each in made for path, _ in each])
            for hook in shardplug.op_table().hooks("shardplug_module_sharded").values():
                hook(module)
    return module


def _inherit(process_group: Any, src_rank: int | None) -> tuple[Group, int | None]:
    """Return the group and source rank. Inside a sharder, they default to the outer call's."""
    outer = edits.current.get()
    group = outer.group if outer and process_group is None else shardplug.group_of(process_group)
    return group, outer.src_rank if outer and outer.group is group and src_rank == 0 else src_rank


def _shard_tensors(
    editor: Editor,
    tensors: dict[str, Tensor],
    layouts: dict[str, Layout],
    all_meta: set[str],
    device: torch.device,
) -> list[Tensor]:
    """Give the tensors their layouts. Return those that still need to be initialised."""
    blanks = []
    for path, cut in layouts.items():
        old = tensors[path]
        before = layout_of(old)
        layout = axes.with_cut(before, cut)
        if before and before.bare is layout.bare and path not in all_meta:
            editor.sharded[id(old)] = old
            continue
        cut_twice = before and editor.group in before.groups and id(old) in editor.sharded
        if before and cut_twice and len(places := editor.places(old)) > 1:
            first, *_, last = places.values()
            raise checks.conflict(last, layout, first, before)
        if path in all_meta:
            place = old.device if meta.kept.get() else devices.named(cut, device) or device
            data = meta.blank_like(old, layout, place)
        else:
            data = shard_tensor(old.detach(), cut.sharding_spec, editor.src_rank, editor.group)
        new = editor.replace(old, data)
        editor.sharded[id(new)] = new
        if path in all_meta and not new.is_meta:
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
    editor.snapshot(old)
    # A sharder with no group of its own uses this call's while it runs, and not the world.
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
        kept = aliases.between(after, rest) if aliased else {}
        aliases.refuse({k: paths.join(path, name) for k, name in aliased.items() if k not in kept})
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
    """Map the name of each tensor that is tied to one outside the module to its path there."""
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

    The code outside would assume that its plain tensors are the same on every rank.
    """
    names = {id(x): name for name, x in paths.tensors_of(module).items()}
    homes = tuple(f"{p}." for p, each in paths.modules_of(editor.root).items() if each is module)
    for other, x in paths.tensors_of(editor.root).items():
        if id(x) in names and not other.startswith(homes):
            raise ValueError(
                f"cannot shard {path!r}: it gives each rank a batch of its own, but its "
                f"{names[id(x)]!r} is tied to {other!r}. Give each a tensor of its own"
            )


def _materialise(editor: Editor) -> list[Tensor]:
    """Allocate what is still on the meta device. Return the tensors that no rank has values for."""
    tensors = paths.distinct_tensors(editor.root)
    all_meta, some_meta = meta.find(tensors, editor.group, editor.src_rank)
    device = devices.chosen(map(layout_of, tensors.values()), devices.in_use(tensors, some_meta))
    for path, x in tensors.items():
        if x.is_meta:
            kind = some_meta.get(path, device.type)  # one that is sent goes where its source is
            place = device if kind == device.type else torch.device(kind)
            tensors[path] = editor.replace(x, meta.blank_like(x, layout_of(x), place))
    if editor.src_rank is not None:
        sent = [x for path, x in tensors.items() if path in some_meta]
        parts = [y for x in sent for y in special.memory(x)] + axes.replicas(sent, editor.group)
        broadcast_(parts, editor.group, editor.src_rank)
    return [x for path, x in tensors.items() if path in all_meta]
